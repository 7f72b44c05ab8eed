//! Shows the progress of downloads and image builds, and of the commands' own steps.

use sandtree_image::Report;

#[derive(Default)]
pub struct Progress(sandtree_progress::Progress);

impl Progress {
    /// Ends the last step, and says how it all ended.
    pub fn finish(&self, message: &str) {
        self.0.finish(message);
    }
}

impl Report for Progress {
    fn step(&self, title: &str) {
        self.0.step(title);
    }

    fn detail(&self, line: &str) {
        self.0.detail(line);
    }

    fn bytes(&self, done: u64, total: u64) {
        self.0.bytes(done, total);
    }

    fn note(&self, message: &str) {
        self.0.note(message);
    }
}
