//! This is the part of Hearth's hooks that must be native code. It is built as two shared libraries:
//!
//! - `preload` is in `LD_PRELOAD` of every program. It makes Python and Node load their hooks, lets a server take
//!   direct connections, and splits very large reads.
//! - `addon` is loaded by Node's hook. It is separate because other addons export the same symbol, and a preloaded one
//!   would take their place.
//!
//! Both run a [`reseeder`] thread. They name no C library, so one build loads under any glibc, and under musl.

#![no_std]

#[cfg(feature = "addon")]
mod addon;
#[cfg(feature = "preload")]
mod address;
#[cfg(feature = "preload")]
mod direct;
#[cfg(feature = "preload")]
mod draws;
#[cfg(feature = "preload")]
mod environment;
#[cfg(feature = "preload")]
mod large_reads;
mod libraries;
mod openssl;
#[cfg(feature = "preload")]
mod originals;
#[cfg(feature = "addon")]
mod pools;
#[cfg(feature = "preload")]
mod preload;
mod protocol;
#[cfg(feature = "preload")]
mod python;
mod reseeder;
mod sys;

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    sys::abort()
}
