//! Calls Python's hook from the reseeder thread. All that is used here is in Python's stable ABI.

use core::ffi::{c_char, c_int, c_uint, c_void};

use crate::libraries::Copies;
use crate::openssl::OpenSsl;
use crate::reseeder;
use crate::sys::{self, WHOLE_PROCESS, find_function};

/// A forked child's thread waits in steps, because one long sleep would end at once when a restore moves the clock.
const WAIT_STEPS: usize = 20;
const WAIT_STEP_MICROS: c_uint = 10_000;

type Object = *mut c_void;
type SqliteRandomness = unsafe extern "C" fn(c_int, *mut c_void);

/// Starts the reseeder thread in this process, and in each child that it forks.
pub fn start_reseeder() {
    reseeder::start(run);
    // Pre-fork servers fork in C too, so Python's own fork handlers are not enough.
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe {
        if let Some(register) = sys::REGISTER_ATFORK {
            register(None, None, Some(start_in_child), core::ptr::null_mut());
        } else if let Some(register) = sys::PTHREAD_ATFORK {
            register(None, None, Some(start_in_child));
        }
    }
}

extern "C" fn start_in_child() {
    reseeder::start(run_in_child);
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    let mut openssl = OpenSsl::new();
    // SAFETY: this is the function's type.
    let mut sqlite = unsafe { Copies::<SqliteRandomness>::new(b"libsqlite3", c"sqlite3_randomness") };
    reseeder::run(|| {
        openssl.reseed_all();
        sqlite.for_each(reseed_sqlite);
        call_hook().is_some()
    })
}

/// Reseeds the generator behind SQLite's `random()` and `randomblob()`. It takes a new seed when asked for no bytes.
fn reseed_sqlite(randomness: SqliteRandomness) {
    // SAFETY: the function takes a null buffer.
    unsafe { randomness(0, core::ptr::null_mut()) };
}

/// Runs the reseeder thread of a forked child. Right after a fork, Python makes a new GIL and frees the states of other
/// threads, so this thread waits before it touches the interpreter.
extern "C" fn run_in_child(argument: *mut c_void) -> *mut c_void {
    reseeder::announce(true);
    for _ in 0..WAIT_STEPS {
        sys::usleep(WAIT_STEP_MICROS);
    }
    run(argument)
}

/// Calls `sys._hearth_reseed`. Returns `None` if there is no interpreter, if it has no hook, or if the hook has failed.
fn call_hook() -> Option<()> {
    // The functions are looked up late, because uWSGI may load Python as a plugin.
    // SAFETY: each type is that of Python's C API, and objects are used only while this thread holds the GIL.
    unsafe {
        let is_initialized: unsafe extern "C" fn() -> c_int = find_function(WHOLE_PROCESS, c"Py_IsInitialized")?;
        let take_gil: unsafe extern "C" fn() -> c_int = find_function(WHOLE_PROCESS, c"PyGILState_Ensure")?;
        let release_gil: unsafe extern "C" fn(c_int) = find_function(WHOLE_PROCESS, c"PyGILState_Release")?;
        let from_sys: unsafe extern "C" fn(*const c_char) -> Object = find_function(WHOLE_PROCESS, c"PySys_GetObject")?;
        let call: unsafe extern "C" fn(Object, Object) -> Object =
            find_function(WHOLE_PROCESS, c"PyObject_CallObject")?;
        let release: unsafe extern "C" fn(Object) = find_function(WHOLE_PROCESS, c"Py_DecRef")?;
        let report_error: unsafe extern "C" fn(Object) = find_function(WHOLE_PROCESS, c"PyErr_WriteUnraisable")?;

        // An interpreter that has not started has no generators to reseed. uWSGI's HTTP router is such a process.
        if is_initialized() == 0 {
            return Some(());
        }
        let gil = take_gil();
        let hook = from_sys(c"_hearth_reseed".as_ptr());
        let result = if hook.is_null() { hook } else { call(hook, core::ptr::null_mut()) };
        if !result.is_null() {
            release(result);
        } else if !hook.is_null() {
            report_error(hook);
        }
        release_gil(gil);
        (!result.is_null()).then_some(())
    }
}
