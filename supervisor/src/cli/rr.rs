//! What changes when Backspin is started through a link named `rr`, by tools written for that.

use std::env;
use std::path::{Path, PathBuf};

use clap::builder::Resettable;
use clap::{Arg, ArgAction, Command};

/// Tools choose their arguments and their dialect of the protocol by this. Delve fails to parse it
/// if anything follows.
const VERSION: &str = "version 5.9.0";

pub fn is_linked() -> bool {
    env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("rr"))
}

pub fn adapt(command: Command) -> Command {
    if !is_linked() {
        return command;
    }
    // rr has given `-p` another meaning.
    let record =
        |record| with_h_for("chaos", record).mut_arg("pid", |pid| pid.short(Resettable::Reset));
    let replay = |replay| {
        with_h_for("dbghost", replay)
            .arg(needless('u', "cpu-unbound"))
            .mut_arg("keep_listening", |keep| keep.requires(Resettable::Reset))
    };
    let command = command.name("rr").version(VERSION).mut_subcommand("record", record);
    if cfg!(feature = "replay") { command.mut_subcommand("replay", replay) } else { command }
}

fn with_h_for(option: &str, command: Command) -> Command {
    let help = Arg::new("help").long("help").action(ArgAction::Help).help("Print help");
    command.disable_help_flag(true).arg(help).mut_arg(option, |option| option.short('h'))
}

/// A flag that asks for what Backspin does anyway.
fn needless(short: char, long: &'static str) -> Arg {
    Arg::new(long).short(short).long(long).action(ArgAction::SetTrue).hide(true)
}

pub fn trace_home() -> Option<PathBuf> {
    env::var_os("_RR_TRACE_DIR").filter(|path| is_linked() && !path.is_empty()).map(Into::into)
}
