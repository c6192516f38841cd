//! Macros that turn plain functions into tests, or skip a test.

/// Ends the test unless it runs as root. The report goes to stderr directly, as a passing test's output is hidden.
macro_rules! skip_unless_root {
    () => {
        if !rustix::process::geteuid().is_root() {
            let report = format!("SKIPPED: {}, as it needs root\n", std::thread::current().name().unwrap());
            return std::io::Write::write_all(&mut std::io::stderr(), report.as_bytes()).unwrap();
        }
    };
}

/// Makes two tests of each function: one with the store in a folder, and one with the store in S3.
/// The function is given a server that has not started.
macro_rules! on_both_stores {
    ($($test:ident),+) => {
        mod in_a_folder {
            $(#[test]
            fn $test() {
                super::$test(crate::unstarted());
            })+
        }

        mod in_s3 {
            $(#[test]
            fn $test() {
                let mut server = crate::unstarted();
                server.use_s3();
                super::$test(server);
            })+
        }
    };
}

/// Makes a test of each function. Use it for tests that spend their time waiting for a timeout.
///
/// The first of these tests to start runs all of the functions at the same time, so that their waits overlap. Each
/// test then passes or fails as its own function did.
macro_rules! side_by_side {
    ($($test:ident),+ $(,)?) => {
        mod side_by_side {
            use hearth_harness::{Outcomes, Shared};

            static OUTCOMES: Shared<Outcomes> = Shared::new(|| Outcomes::of(&[$((stringify!($test), &super::$test)),+]));

            $(#[test]
            fn $test() {
                OUTCOMES.get().assert_passed(stringify!($test));
            })+
        }
    };
}
