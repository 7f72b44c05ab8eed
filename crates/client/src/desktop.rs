//! The screen, pointer and keyboard of a sandbox from the template `desktop`.

use crate::{
    Result, Sandbox,
    connection::{call, request_id},
    proto::{
        self, Point, PointerButton,
        input_action::{Click, Drag, Kind, Scroll},
    },
};

/// Points are pixels from the top left corner.
#[derive(Clone, Debug)]
pub struct Desktop(Sandbox);

impl Sandbox {
    pub fn desktop(&self) -> Desktop {
        Desktop(self.clone())
    }
}

fn point((x, y): (u32, u32)) -> Point {
    Point { x, y }
}

impl Desktop {
    pub async fn screenshot(&self) -> Result<proto::GetScreenshotResponse> {
        let request = proto::GetScreenshotRequest { sandbox_id: self.0.id().into() };
        call!(self.0.connection, Idempotent, desktop.get_screenshot(request)).await
    }

    /// Runs actions in order, as one command.
    pub async fn send(&self, actions: impl IntoIterator<Item = Kind>) -> Result<()> {
        let actions = actions.into_iter().map(|kind| proto::InputAction { kind: Some(kind) }).collect();
        let request = proto::SendInputRequest { request_id: request_id(), sandbox_id: self.0.id().into(), actions };
        call!(self.0.connection, Idempotent, desktop.send_input(request)).await.map(drop)
    }

    pub async fn move_to(&self, to: (u32, u32)) -> Result<()> {
        self.send([Kind::Move(point(to))]).await
    }

    /// Once, with the left button.
    pub async fn click(&self, at: (u32, u32)) -> Result<()> {
        self.click_with(at, PointerButton::Left, 1).await
    }

    pub async fn click_with(&self, at: (u32, u32), button: PointerButton, count: u32) -> Result<()> {
        self.send([Kind::Click(Click { at: Some(point(at)), button: button.into(), count })]).await
    }

    pub async fn drag(&self, start: (u32, u32), end: (u32, u32)) -> Result<()> {
        self.send([Kind::Drag(Drag { start: Some(point(start)), end: Some(point(end)), ..Default::default() })]).await
    }

    /// In notches of the wheel, where the pointer is.
    pub async fn scroll(&self, right: i32, down: i32) -> Result<()> {
        self.send([Kind::Scroll(Scroll { at: None, right, down })]).await
    }

    pub async fn type_text(&self, text: &str) -> Result<()> {
        self.send([Kind::Text(text.into())]).await
    }

    /// X keysyms joined by `+`, such as `Return` or `ctrl+l`.
    pub async fn key(&self, key: &str) -> Result<()> {
        self.send([Kind::Key(key.into())]).await
    }
}
