//! Declares the parts of the C library that the hooks use. The `libc` crate would tie the build to one version of
//! glibc.

use core::ffi::{CStr, c_char, c_int, c_long, c_uint, c_void};

pub const O_RDONLY: c_int = 0;
pub const O_WRONLY: c_int = 1;
pub const O_APPEND: c_int = 0o2000;
pub const O_CLOEXEC: c_int = 0o2000000;

pub const SYS_FUTEX: c_long = if cfg!(target_arch = "x86_64") { 202 } else { 98 };
pub const SYS_GETRANDOM: c_long = if cfg!(target_arch = "x86_64") { 318 } else { 278 };

/// The start of `struct dl_phdr_info`.
#[repr(C)]
pub struct LoadedObject {
    pub address: usize,
    pub path: *const c_char,
    pub program_headers: *const c_void,
    pub program_header_count: u16,
    /// How many objects the process has loaded so far, and how many it has unloaded.
    pub loads: u64,
    pub unloads: u64,
}

/// `struct iovec`.
#[repr(C)]
pub struct IoVec {
    pub bytes: *mut u8,
    pub length: usize,
}

/// `struct msghdr`.
#[repr(C)]
pub struct Message {
    pub name: *mut u8,
    pub name_length: u32,
    pub data: *mut IoVec,
    pub data_count: usize,
    pub control: *mut u8,
    pub control_length: usize,
    pub flags: c_int,
}

pub type ObjectVisitor = unsafe extern "C" fn(*const LoadedObject, usize, *mut c_void) -> c_int;
pub type SignalSet = [u64; 16];
pub type ForkHandler = Option<extern "C" fn()>;

unsafe extern "C" {
    #[cfg(panic = "abort")]
    pub safe fn abort() -> !;
    pub fn syscall(number: c_long, ...) -> c_long;
    pub fn prctl(option: c_int, ...) -> c_int;
    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    pub fn read(file: c_int, buffer: *mut u8, length: usize) -> isize;
    pub fn write(file: c_int, buffer: *const u8, length: usize) -> isize;
    pub safe fn lseek(file: c_int, offset: c_long, whence: c_int) -> c_long;
    pub fn close(file: c_int) -> c_int;
    pub fn dup3(file: c_int, target: c_int, flags: c_int) -> c_int;
    pub safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    pub fn bind(socket: c_int, address: *const u8, length: u32) -> c_int;
    pub fn connect(socket: c_int, address: *const u8, length: u32) -> c_int;
    pub fn send(socket: c_int, buffer: *const u8, length: usize, flags: c_int) -> isize;
    pub fn recv(socket: c_int, buffer: *mut u8, length: usize, flags: c_int) -> isize;
    pub fn recvmsg(socket: c_int, message: *mut Message, flags: c_int) -> isize;
    pub fn mmap(at: *mut c_void, length: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut c_void;
    pub fn munmap(at: *mut c_void, length: usize) -> c_int;
    pub fn malloc(length: usize) -> *mut u8;
    pub fn free(memory: *mut u8);
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub fn setenv(name: *const c_char, value: *const c_char, overwrites: c_int) -> c_int;
    pub fn dl_iterate_phdr(visitor: ObjectVisitor, data: *mut c_void) -> c_int;
    pub safe fn get_phys_pages() -> c_long;
    pub safe fn getpagesize() -> c_int;
    pub safe fn usleep(micros: c_uint) -> c_int;
    pub safe fn __errno_location() -> *mut c_int;
}

/// Declares symbols that a process may lack. Each is a static that is `None` where it does.
///
/// Stable Rust has no weak linkage, so the assembler makes a word that the loader fills with the symbol's address.
macro_rules! optional_symbols {
    ($($name:ident = $symbol:literal: $kind:ty;)*) => {$(
        core::arch::global_asm!(
            concat!(".weak ", $symbol),
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 8",
            concat!(".globl optional_", $symbol),
            concat!(".hidden optional_", $symbol),
            concat!("optional_", $symbol, ": .quad ", $symbol),
            ".popsection",
        );
        unsafe extern "C" {
            #[link_name = concat!("optional_", $symbol)]
            pub safe static $name: Option<$kind>;
        }
    )*};
}

optional_symbols! {
    // Before glibc 2.34 these are in libraries that only some programs load.
    DLOPEN = "dlopen": unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
    DLSYM = "dlsym": unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
    DLCLOSE = "dlclose": unsafe extern "C" fn(*mut c_void) -> c_int;
    PTHREAD_CREATE = "pthread_create":
        unsafe extern "C" fn(*mut usize, *const c_void, extern "C" fn(*mut c_void) -> *mut c_void, *mut c_void) -> c_int;
    PTHREAD_SIGMASK = "pthread_sigmask": unsafe extern "C" fn(c_int, *const SignalSet, *mut SignalSet) -> c_int;

    // glibc exports the first of these, and musl the second.
    REGISTER_ATFORK = "__register_atfork": unsafe extern "C" fn(ForkHandler, ForkHandler, ForkHandler, *mut c_void) -> c_int;
    PTHREAD_ATFORK = "pthread_atfork": unsafe extern "C" fn(ForkHandler, ForkHandler, ForkHandler) -> c_int;

    // These are never used. Their presence shows which runtime a process is.
    PYTHON_MARK = "Py_GetVersion": core::ptr::NonNull<c_void>;
    UWSGI_MARK = "uwsgi": core::ptr::NonNull<c_void>;
    NODE_MARK = "_ZN4node5StartEiPPc": core::ptr::NonNull<c_void>;
}

/// This library handle stands for the program and all that it has loaded globally.
pub const WHOLE_PROCESS: *mut c_void = core::ptr::null_mut();

/// Finds a function by name.
///
/// # Safety
///
/// `library` is a handle that `dlsym` takes, such as [`WHOLE_PROCESS`], and `F` is the function's own pointer type.
pub unsafe fn find_function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for the handle, and the name ends in NUL.
    let address = unsafe { DLSYM?(library, name.as_ptr()) };
    // SAFETY: the caller vouches for the type, and the address is not null.
    (!address.is_null()).then(|| unsafe { core::mem::transmute_copy(&address) })
}

/// Runs `work`, and then gives `errno` its earlier value back.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno = __errno_location();
    // SAFETY: `errno` is this thread's own.
    unsafe {
        let before = errno.read();
        let result = work();
        errno.write(before);
        result
    }
}

/// An open file, which is closed when it is dropped.
pub struct File(pub c_int);

impl File {
    pub fn open(path: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the path ends in NUL, and no flag that is used here asks for a mode.
        Self::from_result(unsafe { open(path.as_ptr(), flags | O_CLOEXEC) })
    }

    /// Takes over the descriptor that a call has just returned, unless that call has failed.
    pub fn from_result(descriptor: c_int) -> Option<Self> {
        (descriptor >= 0).then(|| Self(descriptor))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is open, and has no other owner.
        unsafe { close(self.0) };
    }
}
