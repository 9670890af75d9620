//! Chat templates, rendered as `transformers` renders them.

use std::io;
use std::time::SystemTime;

use jiff::Timestamp;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{AutoEscape, Environment, ErrorKind};
use polyreme_core::{Result, error};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter};
use serde_json::{Map, Serializer, Value};

const NAME: &str = "the chat template";

/// The most instructions for one conversation. Real templates take a few hundred a message.
const MAX_INSTRUCTIONS: u64 = 50_000_000;

pub(crate) struct Template {
    environment: Environment<'static>,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

fn refusal(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

impl Template {
    /// `now` is the time that it tells the model.
    pub fn new(source: &str, special_tokens: Map<String, Value>, now: SystemTime) -> Result<Self> {
        let now = Timestamp::try_from(now).unwrap_or_default();
        let unreadable = |cause: minijinja::Error| error!(Data, "cannot read the model's chat template: {cause}");
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(unreadable)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(refusal(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, now).map_err(refusal)
        });
        environment.add_filter("tojson", to_json);

        // These tags only mark the assistant's turns, which are found without them.
        let mut source = source.replace("\r\n", "\n");
        for (tag, plain) in [("endgeneration", "endif"), ("generation", "if true")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
            }
        }
        environment.add_template_owned(NAME, source).map_err(unreadable)?;
        Ok(Self { environment, special_tokens })
    }

    /// With `prompts`, the text ends where the assistant is to go on.
    pub fn render(&self, messages: &[Value], tools: &Value, prompts: bool) -> Result<String> {
        let mut context = self.special_tokens.clone();
        context.insert("messages".to_owned(), messages.into());
        context.insert("tools".to_owned(), tools.clone());
        context.insert("documents".to_owned(), Value::Null);
        context.insert("add_generation_prompt".to_owned(), prompts.into());

        let rendered = self.environment.get_template(NAME).and_then(|template| template.render(Serde(&context)));
        rendered.map_err(|cause| error!(Data, "the model's chat template refuses it: {cause}"))
    }
}

/// Python's `json.dumps` has a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

/// The built-in filter escapes HTML, which the models have not seen.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<u8> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("tojson's ensure_ascii is not implemented"));
    }
    options.assert_all_used()?;

    let mut json = Vec::new();
    let written = match indent.map(|spaces| vec![b' '; spaces.into()]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(refusal)?;
    String::from_utf8(json).map_err(refusal)
}
