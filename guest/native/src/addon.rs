//! This Node addon does what Node's hook cannot do in JavaScript. It exports:
//!
//! - `generation`, an `ArrayBuffer` over the guest's count of restores;
//! - `reseedOpenSSL()`;
//! - `startReseeder()`, whose thread reseeds OpenSSL for draws that pass through no JavaScript, such as TLS's;
//! - `addPool(bytes)`, for a `Uint8Array` that this thread is to refill too.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;

use crate::openssl::OpenSsl;
use crate::{pools, reseeder, sys};

type Env = *mut c_void;
type Value = *mut c_void;
type Callback = extern "C" fn(Env, *mut c_void) -> Value;
type Finalizer = unsafe extern "C" fn(Env, *mut c_void, *mut c_void);

unsafe extern "C" {
    fn napi_create_external_arraybuffer(
        env: Env,
        data: *mut c_void,
        length: usize,
        finalizer: Finalizer,
        hint: *mut c_void,
        result: *mut Value,
    ) -> c_int;
    fn napi_create_function(
        env: Env,
        name: *const c_char,
        name_length: usize,
        callback: Callback,
        data: *mut c_void,
        result: *mut Value,
    ) -> c_int;
    fn napi_get_cb_info(
        env: Env,
        call: *mut c_void,
        count: *mut usize,
        arguments: *mut Value,
        this: *mut Value,
        data: *mut *mut c_void,
    ) -> c_int;
    fn napi_get_buffer_info(env: Env, buffer: Value, bytes: *mut *mut u8, length: *mut usize) -> c_int;
    fn napi_set_named_property(env: Env, object: Value, name: *const c_char, value: Value) -> c_int;
}

/// Node calls this in the main thread and in each worker. An export that cannot be made is left out.
#[unsafe(no_mangle)]
unsafe extern "C" fn napi_register_module_v1(env: Env, exports: Value) -> Value {
    // Each thread gets its own mapping, as some versions of V8 refuse two buffers over one address.
    let Some(generation) = reseeder::map_generation() else { return exports };
    let functions: [(&CStr, Callback); 3] =
        [(c"addPool", add_pool), (c"reseedOpenSSL", reseed_openssl), (c"startReseeder", start_reseeder)];
    // SAFETY: Node passes a valid environment and object. The mapping lasts until `unmap` is called for it.
    unsafe {
        let mut buffer = null_mut();
        napi_create_external_arraybuffer(
            env,
            generation.as_ptr().cast(),
            size_of::<u32>(),
            unmap,
            null_mut(),
            &mut buffer,
        );
        napi_set_named_property(env, exports, c"generation".as_ptr(), buffer);
        for (name, callback) in functions {
            let mut function = null_mut();
            napi_create_function(env, name.as_ptr(), name.count_bytes(), callback, null_mut(), &mut function);
            napi_set_named_property(env, exports, name.as_ptr(), function);
        }
    }
    exports
}

/// Node calls this when it has collected the `generation` buffer.
unsafe extern "C" fn unmap(_: Env, generation: *mut c_void, _hint: *mut c_void) {
    // SAFETY: the buffer that was this mapping's only user has been collected.
    unsafe { sys::munmap(generation, size_of::<u32>()) };
}

extern "C" fn reseed_openssl(_: Env, _: *mut c_void) -> Value {
    OpenSsl::new().reseed_all();
    null_mut()
}

extern "C" fn add_pool(env: Env, call: *mut c_void) -> Value {
    let mut pool = null_mut();
    let mut bytes = null_mut();
    let mut length = 0;
    // SAFETY: each result has room. The hook calls this only in the main thread, and never lets go of the pool.
    unsafe {
        if napi_get_cb_info(env, call, &mut 1, &mut pool, null_mut(), null_mut()) == 0
            && napi_get_buffer_info(env, pool, &mut bytes, &mut length) == 0
        {
            pools::add(bytes, length);
        }
    }
    null_mut()
}

extern "C" fn start_reseeder(_: Env, _: *mut c_void) -> Value {
    reseeder::start(run_reseeder);
    null_mut()
}

extern "C" fn run_reseeder(_: *mut c_void) -> *mut c_void {
    let mut openssl = OpenSsl::new();
    reseeder::run(|| {
        openssl.reseed_all();
        pools::refill_all();
        true
    })
}
