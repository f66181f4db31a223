//! Signals behave as they do natively, and replay.

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::harness::{PATHS, Run, Sandbox, Scenario};

fn handlers(case: &str) -> Scenario {
    Scenario::guest_built_by("cc", "handlers", &["-fexceptions"]).argument(case)
}

fn jobs(case: &str) -> Scenario {
    Scenario::guest("jobs").argument(case)
}

#[test]
fn real_time_signals_keep_their_order() {
    handlers("queues").matches_native();
    handlers("queue_into_a_loop").matches_native();
}

#[test]
fn timers_interrupt_a_loop() {
    handlers("timers").matches_native();
}

#[test]
fn a_fast_timer_lets_the_program_finish() {
    handlers("timer_faster_than_its_handler").matches_native();
}

#[test]
fn an_interrupt_that_overtakes_a_trap_kills_nothing() {
    handlers("traps_under_a_timer").matches_native();
}

#[test]
fn a_restarted_wait_never_shows_the_kernels_own_codes() {
    handlers("waits_under_a_timer").matches_native();
}

#[test]
fn a_tick_that_waits_for_its_turn_does_not_kill() {
    handlers("timer_stopped_by_another_thread").matches_native();
}

#[test]
fn signals_are_read_and_waited_for() {
    handlers("signal_descriptor").matches_native();
}

#[test]
fn handlers_edit_their_context_and_jump_out() {
    handlers("edited_context").matches_native();
    handlers("jumping_out").matches_native();
}

#[test]
fn a_fault_in_the_sigsegv_handler_kills() {
    handlers("fault_in_handler").exiting_with(128 + 11).matches_native();
}

#[test]
fn a_frame_that_does_not_fit_becomes_sigsegv() {
    handlers("bad_stack").matches_native();
}

#[test]
fn sigtrap_to_the_process_group_spares_the_recorder() {
    handlers("trap_to_group").matches_native();
}

#[test]
fn the_recorders_traps_leave_sigsegv_alone() {
    handlers("traps_with_sigsegv_blocked").matches_native();
}

#[test]
fn cancellation_runs_destructors() {
    handlers("cancellation").matches_native();
}

#[test]
fn ignored_signals_cut_no_wait_or_write_short() {
    Scenario::guest("ignored").matches_native();
    Scenario::guest("ignored").argument("with a second thread").matches_native();
}

#[test]
fn processes_stop_and_continue() {
    jobs("stop_and_continue").matches_native();
}

#[test]
fn a_background_process_stops_at_its_terminal() {
    jobs("background_terminal").matches_native();
}

#[test]
fn a_process_is_killed_at_any_moment() {
    jobs("killed").replays();
}

#[test]
fn a_process_is_killed_while_the_recorder_deals_with_it() {
    Scenario::guest("cut_off").argument("in_a_stop").replays();
}

#[test]
fn the_last_output_of_a_killed_thread_is_replayed() {
    Scenario::guest("cut_off").argument("in_a_write").replays();
}

#[test]
fn signals_from_outside_reach_the_program_once() {
    for options in PATHS {
        let sandbox = Sandbox::new();
        sandbox.add_guest("jobs", &[]);
        let mut command = sandbox.backspin(&["record"]);
        let recorder = command.args(options).args(["./jobs", "signalled_from_outside"]).start();
        recorder.wait_for("ready");
        kill_process_group(recorder.pid(), Signal::INT).unwrap();
        recorder.wait_for("interrupted");
        kill_process(recorder.pid(), Signal::TERM).unwrap();
        assert!(recorder.wait_for("SIGTERM").contains("1 SIGINT, 1 SIGTERM"));
        kill_process(recorder.pid(), Signal::TERM).unwrap();
        let recorded = recorder.finish().exits_with(128 + 15);
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
}
