//! YAML as a tree whose scalars stay text. Typing them would make 1.1 of `1.10`, false of `no`, and 60010 of the user
//! `1000:10`.

use std::{collections::HashMap, rc::Rc};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use libyaml_safer::{Event, EventData, Parser, ScalarStyle};

use crate::limits;

pub type Mapping = IndexMap<Rc<str>, Node>;

/// An alias shares its anchor's node, so a small file stays small.
#[derive(Clone, Default)]
pub enum Node {
    #[default]
    Null,
    Text(Rc<str>),
    List(Rc<[Node]>),
    Mapping(Rc<Mapping>),
}

struct Loader<'a> {
    parser: Parser<&'a [u8]>,
    /// Each with the number of levels that it spans.
    anchors: HashMap<String, (Node, usize)>,
    keys: usize,
}

pub fn parse(text: &str) -> Result<Node> {
    let mut loader = Loader { parser: Parser::new(), anchors: HashMap::new(), keys: 0 };
    loader.parser.set_input(text.as_bytes());
    let mut document = None;
    loop {
        let event = loader.parser.parse()?;
        match event.data {
            EventData::StreamEnd => return Ok(document.unwrap_or_default()),
            EventData::StreamStart { .. } | EventData::DocumentStart { .. } | EventData::DocumentEnd { .. } => {}
            _ => ensure!(document.replace(loader.node(event, 0)?.0).is_none(), "it has several documents"),
        }
    }
}

impl Loader<'_> {
    /// The node that starts with `event`, and the levels that it spans. Reading or dropping a level takes stack.
    fn node(&mut self, event: Event, depth: usize) -> Result<(Node, usize)> {
        let line = event.start_mark.line + 1;
        let check_depth = |levels| {
            ensure!(
                depth + levels <= limits::COMPOSE_DEPTH,
                "line {line} is nested over {} deep",
                limits::COMPOSE_DEPTH
            );
            Ok(())
        };
        check_depth(1)?;
        let (anchor, tag, loaded) = match event.data {
            EventData::Alias { anchor } => {
                let loaded = self.anchors.get(&anchor).with_context(|| format!("line {line} has an unknown alias"))?;
                return check_depth(loaded.1).map(|()| loaded.clone());
            }
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let is_null = match &tag {
                    Some(tag) => tag.ends_with(":null"),
                    None => style == ScalarStyle::Plain && ["", "~", "null", "Null", "NULL"].contains(&&*value),
                };
                (anchor, tag, (if is_null { Node::Null } else { Node::Text(value.into()) }, 1))
            }
            EventData::SequenceStart { anchor, tag, .. } => (anchor, tag, self.list(depth)?),
            EventData::MappingStart { anchor, tag, .. } => (anchor, tag, self.mapping(depth)?),
            _ => bail!("line {line} has no value"),
        };
        ensure!(tag.is_none_or(|tag| tag.starts_with("tag:yaml.org,2002:")), "line {line} has an unknown tag");
        self.anchors.extend(anchor.map(|name| (name, loaded.clone())));
        Ok(loaded)
    }

    fn list(&mut self, depth: usize) -> Result<(Node, usize)> {
        let (mut items, mut levels) = (Vec::new(), 0);
        loop {
            let event = self.parser.parse()?;
            if event.data == EventData::SequenceEnd {
                return Ok((Node::List(items.into()), levels + 1));
            }
            let (item, item_levels) = self.node(event, depth + 1)?;
            items.push(item);
            levels = levels.max(item_levels);
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<(Node, usize)> {
        let (mut mapping, mut levels) = (Mapping::new(), 0);
        loop {
            let event = self.parser.parse()?;
            if event.data == EventData::MappingEnd {
                break;
            }
            let line = event.start_mark.line + 1;
            let key = match self.node(event, depth + 1)?.0 {
                Node::Text(key) if key.len() <= limits::COMPOSE_KEY_BYTES => key,
                Node::Null => "null".into(),
                _ => bail!("line {line} has a key that is not text of up to {} bytes", limits::COMPOSE_KEY_BYTES),
            };
            let event = self.parser.parse()?;
            let (value, value_levels) = self.node(event, depth + 1)?;
            ensure!(mapping.insert(key.clone(), value).is_none(), "line {line} repeats the key '{key}'");
            levels = levels.max(value_levels);
        }
        let merged = match mapping.shift_remove("<<") {
            Some(Node::List(several)) => several,
            one => one.into_iter().collect(),
        };
        self.count_keys(mapping.len())?;
        // The mapping's own keys go over merged ones, and earlier merges over later ones.
        for other in merged.iter() {
            let Node::Mapping(other) = other else { bail!("only mappings can be merged with <<") };
            self.count_keys(other.len().max(1))?;
            for (key, value) in other.iter() {
                mapping.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        Ok((Node::Mapping(mapping.into()), levels + 1))
    }

    fn count_keys(&mut self, count: usize) -> Result<()> {
        self.keys += count;
        ensure!(self.keys <= limits::COMPOSE_KEYS, "it comes to over {} keys", limits::COMPOSE_KEYS);
        Ok(())
    }
}
