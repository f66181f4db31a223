//! `backspin completions` and `backspin man`, both made from the definition of the command line.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

pub fn completions(shell: Shell, mut command: Command) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "backspin", &mut script);
    super::print(str::from_utf8(&script)?)
}

/// One page, with a section for each command.
pub fn man_page(command: Command) -> Result<u8> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let (mut page, whole) = (Vec::new(), Man::new(command.clone()));
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    for subcommand in command.get_subcommands() {
        let (mut section, man) = (Vec::new(), Man::new(subcommand.clone()));
        man.render_synopsis_section(&mut section)?;
        man.render_description_section(&mut section)?;
        man.render_options_section(&mut section)?;
        page += &format!(".SH {}\n", subcommand.get_name().to_uppercase());
        for line in str::from_utf8(&section)?.lines() {
            page += if line.starts_with(".SH") { ".PP" } else { line };
            page += "\n";
        }
    }
    super::print(&page)
}
