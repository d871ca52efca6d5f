//! A reader for the opcodes of pickle protocol 0 that MXNet's optimizers use.
//!
//! It builds a graph of plain values. A call is stored as a call, and never made.

use rustc_hash::FxHashMap;

use crate::base::{Result, bail, ensure, error};

/// Bounds the work and memory that one pickle can ask for.
const MAX_BYTES: usize = 16 << 20;

/// Values refer to each other by position, so that sharing and cycles need no special care.
enum Node {
    None,
    Number(f64),
    Text(String),
    Global {
        module: String,
        name: String,
    },
    /// A tuple or a list.
    Sequence(Vec<usize>),
    /// Keys and values, alternating.
    Dict(Vec<usize>),
    Call {
        function: usize,
        arguments: usize,
        state: Option<usize>,
    },
}

/// A parsed pickle.
pub struct Pickle {
    nodes: Vec<Node>,
    root: usize,
}

#[derive(Default)]
struct Unpickler {
    nodes: Vec<Node>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: FxHashMap<u32, usize>,
}

impl Pickle {
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, "it is over the limit of {MAX_BYTES} bytes");
        let (mut unpickler, total) = (Unpickler::default(), bytes.len());
        loop {
            let at = total - bytes.len();
            match *bytes.split_off_first().ok_or_else(|| error!("it ends before its STOP opcode"))? {
                b'.' => return Ok(Self { root: unpickler.pop()?, nodes: unpickler.nodes }),
                opcode => {
                    unpickler.run(opcode, &mut bytes).map_err(|cause| error!("{cause} at byte {at}"))?
                }
            }
        }
    }

    pub fn root(&self) -> Item<'_> {
        Item { nodes: &self.nodes, at: self.root }
    }
}

impl Unpickler {
    fn run(&mut self, opcode: u8, bytes: &mut &[u8]) -> Result<()> {
        let node = match opcode {
            b'N' => Node::None,
            b'I' | b'F' | b'L' => Node::Number(parsed(line(bytes)?.trim_end_matches('L'))?),
            b'V' => Node::Text(unescape(&line(bytes)?)?),
            b'c' => Node::Global { module: line(bytes)?, name: line(bytes)? },
            b't' | b'l' => Node::Sequence(self.pop_to_mark()?),
            b'd' => Node::Dict(self.pop_to_mark()?),
            b'R' => Node::Call { arguments: self.pop()?, function: self.pop()?, state: None },
            _ => return self.run_in_place(opcode, bytes),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(())
    }

    /// Runs an opcode that makes no new value.
    fn run_in_place(&mut self, opcode: u8, bytes: &mut &[u8]) -> Result<()> {
        match opcode {
            b'(' => self.marks.push(self.stack.len()),
            b'p' => drop(self.memo.insert(parsed(&line(bytes)?)?, self.top()?)),
            b'g' => {
                let slot = parsed(&line(bytes)?)?;
                self.stack.push(*self.memo.get(&slot).ok_or_else(|| error!("the memo has no entry {slot}"))?);
            }
            b'a' | b'b' | b's' => {
                let value = self.pop()?;
                let key = if opcode == b's' { Some(self.pop()?) } else { None };
                let target = self.top()?;
                match (opcode, &mut self.nodes[target]) {
                    (b'a', Node::Sequence(items)) | (b's', Node::Dict(items)) => {
                        items.extend(key.into_iter().chain([value]));
                    }
                    (b'b', Node::Call { state, .. }) => *state = Some(value),
                    _ => bail!("opcode {:?} meets the wrong kind of value", char::from(opcode)),
                }
            }
            _ => bail!("unsupported opcode {opcode:#04x}"),
        }
        Ok(())
    }

    fn top(&self) -> Result<usize> {
        self.stack.last().copied().ok_or_else(|| error!("the stack is empty"))
    }

    fn pop(&mut self) -> Result<usize> {
        self.stack.pop().ok_or_else(|| error!("the stack is empty"))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<usize>> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        Ok(self.stack.split_off(mark.ok_or_else(|| error!("a MARK is missing"))?))
    }
}

/// Takes one line, as Latin-1.
fn line(bytes: &mut &[u8]) -> Result<String> {
    let end = bytes.iter().position(|&byte| byte == b'\n').ok_or_else(|| error!("a line has no end"))?;
    let text = bytes[..end].iter().copied().map(char::from).collect();
    *bytes = &bytes[end + 1..];
    Ok(text)
}

fn parsed<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| error!("{:?} is not a number", text.chars().take(40).collect::<String>()))
}

fn unescape(mut escaped: &str) -> Result<String> {
    let mut text = String::new();
    while let Some((before, after)) = escaped.split_once('\\') {
        text.push_str(before);
        let digits = match after.as_bytes().first() {
            Some(b'u') => 4,
            Some(b'U') => 8,
            _ => bail!("a string has a stray backslash"),
        };
        let code = after.get(1..=digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let code = code.ok_or_else(|| error!("a string has a broken escape"))?;
        text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
        escaped = &after[1 + digits..];
    }
    Ok(text + escaped)
}

/// One value in a [`Pickle`].
#[derive(Clone, Copy)]
pub struct Item<'a> {
    nodes: &'a [Node],
    at: usize,
}

impl<'a> Item<'a> {
    fn node(self) -> &'a Node {
        &self.nodes[self.at]
    }

    fn at(self, at: usize) -> Self {
        Self { at, ..self }
    }

    pub fn text(self) -> Option<&'a str> {
        if let Node::Text(text) = self.node() { Some(text) } else { None }
    }

    /// A Python or NumPy number, or a boolean.
    pub fn number(self) -> Option<f64> {
        if let Node::Number(number) = self.node() { Some(*number) } else { self.numpy_scalar() }
    }

    /// A number that can be a key's.
    pub fn key_number(self) -> Option<u32> {
        self.number().filter(|&number| f64::from(number as u32) == number).map(|number| number as u32)
    }

    /// The items of a tuple or list.
    pub fn items(self) -> impl Iterator<Item = Item<'a>> {
        let items = if let Node::Sequence(items) = self.node() { &items[..] } else { &[] };
        items.iter().map(move |&at| self.at(at))
    }

    /// The keys and values of a dict.
    pub fn entries(self) -> impl Iterator<Item = (Item<'a>, Item<'a>)> {
        let items = if let Node::Dict(items) = self.node() { &items[..] } else { &[] };
        items.chunks_exact(2).map(move |pair| (self.at(pair[0]), self.at(pair[1])))
    }

    /// A dict's value for `key`, unless it is missing or `None`.
    pub fn get(self, key: &str) -> Option<Item<'a>> {
        let (_, value) = self.entries().filter(|(name, _)| name.text() == Some(key)).last()?;
        (!matches!(value.node(), Node::None)).then_some(value)
    }

    /// The module, class and attributes of an ordinary Python object.
    pub fn object(self) -> Result<(&'a str, &'a str, Item<'a>)> {
        let Some(((module, name), arguments, state)) = self.call() else { bail!("it is not an object") };
        let rebuilds = matches!((module, name), ("copy_reg" | "copyreg", "_reconstructor"));
        ensure!(rebuilds, "it calls {module}.{name}");
        let class = arguments.items().next().and_then(Item::global);
        let (module, class) = class.ok_or_else(|| error!("it names no class"))?;
        Ok((module, class, state.unwrap_or(arguments)))
    }

    fn global(self) -> Option<(&'a str, &'a str)> {
        if let Node::Global { module, name } = self.node() { Some((module, name)) } else { None }
    }

    /// The function, arguments and state of a call.
    fn call(self) -> Option<((&'a str, &'a str), Item<'a>, Option<Item<'a>>)> {
        let &Node::Call { function, arguments, state } = self.node() else { return None };
        Some((self.at(function).global()?, self.at(arguments), state.map(|at| self.at(at))))
    }

    /// The arguments, if this is a call of a function with this name.
    fn arguments_of(self, name: &str) -> Option<impl Iterator<Item = Item<'a>>> {
        self.call().filter(|((_, function), ..)| *function == name).map(|(_, arguments, _)| arguments.items())
    }

    fn numpy_scalar(self) -> Option<f64> {
        let mut arguments = self.arguments_of("scalar")?;
        let dtype = arguments.next()?.arguments_of("dtype")?.next()?.text()?;
        let latin1 = arguments.next()?.arguments_of("encode")?.next()?.text()?;
        let bytes: Vec<u8> = latin1.chars().take(9).map(|c| u8::try_from(c).ok()).collect::<Option<_>>()?;
        Some(match dtype {
            "f4" => f32::from_le_bytes(bytes.try_into().ok()?).into(),
            "f8" => f64::from_le_bytes(bytes.try_into().ok()?),
            "i4" => i32::from_le_bytes(bytes.try_into().ok()?).into(),
            "i8" => i64::from_le_bytes(bytes.try_into().ok()?) as f64,
            "b1" => u8::from_le_bytes(bytes.try_into().ok()?).into(),
            _ => return None,
        })
    }
}
