//! The built-in templates for agents, with E2B's SDKs. The checks themselves are in `interpreter.py`.

use hearth_harness::Shared;

use crate::e2b::sdk_command;
use crate::*;

/// `hearth setup` fills the cache, from which the server then copies the templates.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    assert_contains(&server.cli(&["setup"]).stderr, "the templates for agents are ready");
    server.start();
    assert_contains(&server.cli(&["template", "build", "code-interpreter-v1"]).stderr, "from the cache folder");
    server
});

/// Makes a test of each check.
macro_rules! checks {
    ($($test:ident: $check:literal,)+) => {
        $(#[test]
        #[ignore = "builds large templates; tests/run --large runs it"]
        fn $test() {
            let server = SERVER.get();
            let mut python = sdk_command(&server, &format!("{}/bin/python", test_tools()));
            Output::of(python.args(["-c", include_str!("interpreter.py"), $check])).success();
        })+
    };
}

checks! {
    the_default_sandbox_has_the_usual_tools_and_a_pip_that_needs_no_flags: "tools",
    results_come_in_all_of_their_forms: "results",
    output_arrives_while_the_code_runs: "streaming",
    each_language_keeps_its_state: "languages",
    any_text_can_be_a_variable_for_one_run: "variables",
    a_timeout_interrupts_the_code_and_keeps_the_state: "interrupts",
    code_that_ignores_its_interrupt_gives_way_to_the_next: "stuck",
    contexts_are_apart_and_can_be_restarted_at_any_time: "contexts",
    the_interpreter_comes_back_after_its_processes_die: "deaths",
    state_survives_a_pause_and_a_fork_and_random_numbers_differ: "copies",
    a_template_on_top_of_the_interpreter_has_it_running: "derived",
    commands_can_change_the_files_that_code_has_made: "shared_files",
    a_start_command_can_run_beside_the_interpreter: "own_start",
    a_source_gets_the_tools_that_the_sdks_need: "prepared",
}
