//! What changes when Backspin is started through a link named `rr`, by tools written for that.

use std::env;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command};

/// Tools choose their arguments and their dialect of the protocol by this. Delve fails to parse it
/// if anything follows.
const VERSION: &str = "version 5.9.0";

fn is_linked() -> bool {
    env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("rr"))
}

pub fn adapt(command: Command) -> Command {
    if !is_linked() {
        return command;
    }
    command.name("rr").version(VERSION).mut_subcommand("replay", |replay| {
        let help = Arg::new("help").long("help").action(ArgAction::Help).help("Print help");
        replay.disable_help_flag(true).arg(help).mut_arg("dbghost", |host| host.short('h'))
    })
}

pub fn trace_home() -> Option<PathBuf> {
    env::var_os("_RR_TRACE_DIR").filter(|path| is_linked() && !path.is_empty()).map(Into::into)
}
