//! Shortens text that a model, a guest or a server wrote.

/// With single spaces between its words, and cut after `bytes`.
pub fn one_line(text: &str, bytes: usize) -> String {
    let mut line = String::new();
    for word in text.split_whitespace() {
        line.extend([if line.is_empty() { "" } else { " " }, word]);
        if line.len() > bytes {
            return format!("{}...", &line[..line.floor_char_boundary(bytes)]);
        }
    }
    line
}
