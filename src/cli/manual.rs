//! `toolgate manual`: the manual page, made from the commands' help.

use std::io::{self, Write};

use clap::Command;
use clap_mangen::Man;

pub fn render(mut command: Command) -> io::Result<Vec<u8>> {
    command = command.disable_help_subcommand(true);
    command.build();
    let mut page = Vec::new();
    let man = Man::new(command.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    writeln!(page, ".SH COMMANDS")?;
    for subcommand in command.get_subcommands() {
        render_subcommand(subcommand, &mut page)?;
    }
    Ok(page)
}

fn render_subcommand(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    if command.has_subcommands() {
        return command
            .get_subcommands()
            .try_for_each(|subcommand| render_subcommand(subcommand, page));
    }
    writeln!(page, ".SS {}", command.get_bin_name().unwrap_or_default())?;
    let man = Man::new(command.clone());
    let mut sections = Vec::new();
    man.render_description_section(&mut sections)?;
    man.render_options_section(&mut sections)?;
    // Their own headings would end the section COMMANDS.
    for line in String::from_utf8_lossy(&sections)
        .lines()
        .filter(|line| !line.starts_with(".SH "))
    {
        writeln!(page, "{line}")?;
    }
    Ok(())
}
