//! Markdown tables that are printed a line at a time.

pub struct Table {
    pub first_width: usize,
    pub width: usize,
}

impl Table {
    pub fn print_heading<'a>(&self, titles: impl Iterator<Item = &'a str> + Clone) {
        self.print_line(titles.clone().map(String::from));
        let rule = |(column, _)| format!("{:->1$}", ":", self.width_of(column));
        self.print_line(titles.enumerate().map(rule));
    }

    pub fn print_line(&self, cells: impl Iterator<Item = String>) {
        let pad = |(column, cell)| format!("{cell:>0$}", self.width_of(column));
        println!("| {} |", cells.enumerate().map(pad).collect::<Vec<_>>().join(" | "));
    }

    fn width_of(&self, column: usize) -> usize {
        if column == 0 { self.first_width } else { self.width }
    }
}

pub fn size(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
