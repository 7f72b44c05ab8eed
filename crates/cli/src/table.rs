//! Text in columns, lined up by its width on a terminal. A row is always one line, so that scripts can read it.

use comfy_table::{Cell, ContentLineStyle, LineStyle, Table, TableStyle};

/// A row with a longer cell is not lined up, or it would push every row's next column off the screen.
pub const MAX_CELL_CHARS: usize = 48;

fn fits(text: &str) -> bool {
    text.chars().nth(MAX_CELL_CHARS).is_none()
}

/// With two spaces between the columns. The last column can be of any length.
pub fn plain<const N: usize>(rows: &[[String; N]]) -> String {
    let is_aligned = |row: &&[String; N]| row[..N - 1].iter().all(|cell| fits(cell));
    let mut table = Table::new();
    table.load_style(TableStyle::new()).add_rows(rows.iter().filter(is_aligned).map(|row| &row[..N - 1]));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let mut aligned = table.lines();
    let line = |row| if is_aligned(&row) { aligned.next().unwrap_or_default() + &row[N - 1] } else { row.join("  ") };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// With a line between the columns, and one below the header.
pub fn ruled(header: &[String], rows: &[Vec<Cell>]) -> Vec<String> {
    const BARS: ContentLineStyle = ContentLineStyle::none().junction('│');
    const RULE: LineStyle = LineStyle::none().fill('─').junction('┼');
    let is_aligned = |row: &&Vec<Cell>| row.len() == header.len() && row.iter().all(|cell| fits(&cell.content()));
    let mut table = Table::new();
    table.load_style(TableStyle::new().header_lines(BARS).header_separator(RULE).content_lines(BARS));
    table.set_header(header).add_rows(rows.iter().filter(is_aligned).cloned());
    for (at, column) in table.column_iter_mut().enumerate() {
        column.set_padding(((at > 0).into(), (at + 1 < header.len()).into()));
    }
    let mut aligned = table.lines().map(|line| line.trim_end().to_owned());
    let mut lines: Vec<_> = aligned.by_ref().take(2).collect();
    lines.extend(rows.iter().map(|row| match is_aligned(&row) {
        true => aligned.next().unwrap_or_default(),
        false => row.iter().map(Cell::content).collect::<Vec<_>>().join(" │ "),
    }));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_and_combining_characters_line_up() {
        let rows = [["NAME", "N"], ["日本語", "1"], ["e\u{301}", "2"]].map(|row| row.map(String::from));
        assert_eq!(plain(&rows), "NAME    N\n日本語  1\ne\u{301}       2");
        let cells = rows.each_ref().map(|row| row.iter().map(Cell::new).collect());
        assert_eq!(ruled(&rows[0], &cells[1..]), ["NAME   │ N", "───────┼──", "日本語 │ 1", "e\u{301}      │ 2"]);
    }

    #[test]
    fn a_long_cell_stays_whole_on_its_line_and_moves_no_other_row() {
        let long = "x ".repeat(40_000);
        let rows = [["A", "B"], [&long, "1"], ["aa", &long]].map(|row| row.map(String::from));
        assert_eq!(plain(&rows), format!("A   B\n{long}  1\naa  {long}"));
        let cells = [vec![Cell::new(&long), Cell::new(1)], vec![Cell::new("aa"), Cell::new(2)]];
        assert_eq!(ruled(&rows[0], &cells), ["A  │ B", "───┼──", &format!("{long} │ 1"), "aa │ 2"]);
    }
}
