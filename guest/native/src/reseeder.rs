//! Runs the thread that reseeds its process's random generators after each restore.

use core::ffi::{c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use crate::protocol::{GENERATION_FILE, thread_name};
use crate::sys::{self, File};

const PROT_READ: c_int = 1;
const MAP_SHARED: c_int = 1;
const FUTEX_WAIT: usize = 0;
const SIG_SETMASK: c_int = 2;
const PR_SET_NAME: c_int = 15;

/// The main function of a reseeder thread. It ends in a call of `run`.
pub type ThreadMain = extern "C" fn(*mut c_void) -> *mut c_void;

/// The process's mapping of the generation. It is never unmapped.
static GENERATION: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());
/// The last generation that this process was reseeded for. A forked child inherits it, and so catches up by itself.
static HANDLED: AtomicU32 = AtomicU32::new(0);

/// Maps the generation, read-only.
pub fn map_generation() -> Option<NonNull<AtomicU32>> {
    let file = File::open(GENERATION_FILE, sys::O_RDONLY)?;
    // SAFETY: the kernel chooses the address, so no memory that is in use is replaced.
    let address = unsafe { sys::mmap(ptr::null_mut(), size_of::<u32>(), PROT_READ, MAP_SHARED, file.0, 0) };
    NonNull::new(address.cast()).filter(|_| address as isize != -1)
}

fn generation() -> Option<&'static AtomicU32> {
    // SAFETY: the pointer is null, or a mapping that lasts as long as the process.
    unsafe { GENERATION.load(Ordering::Acquire).as_ref() }
}

/// Starts the thread, or returns `None` if the process cannot have one. Call this once in a process, and again in each
/// forked child, because a fork copies only the calling thread.
pub fn start(main: ThreadMain) -> Option<()> {
    if generation().is_none() {
        GENERATION.store(map_generation()?.as_ptr(), Ordering::Release);
        HANDLED.store(generation()?.load(Ordering::Relaxed), Ordering::Relaxed);
    }
    let create_thread = sys::PTHREAD_CREATE?;
    let set_signal_mask = sys::PTHREAD_SIGMASK?;
    let mut thread = 0;
    let mut programs_mask = [0; 16];
    // The thread inherits a mask that blocks every signal, so it never takes one that is meant for the program.
    // SAFETY: each pointer is valid during its call, and no `ThreadMain` uses its argument.
    unsafe {
        set_signal_mask(SIG_SETMASK, &all_signals(), &mut programs_mask);
        create_thread(&mut thread, ptr::null(), main, ptr::null_mut());
        set_signal_mask(SIG_SETMASK, &programs_mask, ptr::null_mut());
    }
    Some(())
}

/// Returns every signal except 32 to 34, with which the C library makes every thread follow a call such as `setuid`.
fn all_signals() -> sys::SignalSet {
    let mut set = [0; 16];
    // Bit n stands for signal n + 1.
    set[0] = !(0b111 << 31);
    set
}

/// Names the calling thread for the last generation that it has handled.
pub fn announce(has_reseeded: bool) {
    let name = thread_name(HANDLED.load(Ordering::Relaxed), has_reseeded);
    // SAFETY: the name ends in NUL.
    unsafe { sys::prctl(PR_SET_NAME, name.as_ptr()) };
}

/// Calls `reseed` for each new generation. `reseed` reseeds a runtime's generators, and returns whether it could.
pub fn run(mut reseed: impl FnMut() -> bool) -> *mut c_void {
    let Some(generation) = generation() else { return ptr::null_mut() };
    announce(true);
    loop {
        let handled = HANDLED.load(Ordering::Relaxed);
        // SAFETY: the futex is mapped. The wait returns at once if its value has changed.
        unsafe { sys::syscall(sys::SYS_FUTEX, generation.as_ptr(), FUTEX_WAIT, handled as usize, 0usize) };
        let current = generation.load(Ordering::Relaxed);
        if current != handled {
            let has_reseeded = reseed();
            HANDLED.store(current, Ordering::Relaxed);
            announce(has_reseeded);
        }
    }
}
