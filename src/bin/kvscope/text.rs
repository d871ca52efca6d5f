//! Lays out text for a terminal, which `console` prints, and quotes it for a shell.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use comfy_table::{CellAlignment, presets};
use kvscope::internal::Table;

const LINE_WIDTH: usize = 100;

/// Spells out control characters, so that a name from a file cannot command the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(
            |letter| {
                if letter.is_control() { letter.escape_default().to_string() } else { letter.to_string() }
            },
        )
        .collect()
}

/// A paragraph that hangs from `lead`.
pub fn wrap(lead: &str, paragraph: &str) -> String {
    let mut text = lead.to_owned();
    let mut column = 0;
    for word in paragraph.split(' ') {
        if column > 0 && lead.len() + column + word.len() >= LINE_WIDTH {
            text.extend(["\n", &" ".repeat(lead.len())]);
            column = 0;
        }
        text.extend([if column > 0 { " " } else { "" }, word]);
        column += word.len() + 1;
    }
    text + "\n"
}

/// A table under its title, with all but the first column aligned to the right.
pub fn table(Table { title, header, rows, .. }: &Table) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).set_header(header.iter().map(|name| printable(name)));
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    let lines: String = table.lines().map(|line| format!(" {}\n", line.trim_end())).collect();
    format!("\n{title}\n{lines}")
}

/// A command line that a shell splits into exactly these words.
pub fn shell_line(words: &[impl AsRef<OsStr>]) -> OsString {
    let quote = |word: &OsStr| {
        let pieces: Vec<&[u8]> = word.as_bytes().split(|&byte| byte == b'\'').collect();
        [b"'", &pieces.join(&b"'\\''"[..])[..], b"'"].concat()
    };
    OsString::from_vec(words.iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(&b' '))
}
