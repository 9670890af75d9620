//! A description of a model, for people to read.

use std::fmt;

use polyreme_core::ir::Type;

use crate::StepPlan;

/// A model's inputs and outputs, what becomes of each of its tensors in training, and what cannot be run. It prints.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub(crate) title: String,
    /// Names and types.
    pub(crate) inputs: Vec<(String, String)>,
    pub(crate) outputs: Vec<(String, String)>,
    pub(crate) rows: Vec<Row>,
    pub(crate) copies: Vec<String>,
    pub(crate) lost: Vec<String>,
    pub(crate) unsupported: Vec<String>,
    pub(crate) large_ops: Vec<String>,
}

impl Summary {
    /// Also lists the functions that a step runs as one op each.
    #[must_use]
    pub fn with_large_ops(self, plan: &StepPlan) -> Self {
        Self { large_ops: plan.large_ops().map(|(name, count)| format!("{count} x {name}")).collect(), ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Row {
    pub names: Vec<String>,
    pub ty: Type,
    pub verdict: &'static str,
    pub reason: String,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            |row: &Row| row.names.iter().map(|name| name.escape_debug().to_string()).collect::<Vec<_>>().join(" = ");
        let width = |cell: &dyn Fn(&Row) -> String| {
            self.rows.iter().map(|row| cell(row).chars().count()).max().unwrap_or(0).min(100)
        };
        let names = width(&name);
        let types = width(&|row| row.ty.to_string());
        let row = |row: &Row| {
            format!("{:9}  {:names$}  {:types$}  {}", row.verdict, name(row), row.ty.to_string(), row.reason)
        };
        let ports = |ports: &[(String, String)]| {
            ports.iter().map(|(name, ty)| format!("{}  {ty}", name.escape_debug())).collect()
        };
        let sections: [(&str, Vec<String>); 7] = [
            ("inputs", ports(&self.inputs)),
            ("outputs", ports(&self.outputs)),
            ("float tensors", self.rows.iter().map(row).collect()),
            ("copies, which learn apart unless they are tied", self.copies.clone()),
            ("parameters that the exporter has folded, merged or removed", self.lost.clone()),
            ("recognised, and run as one op each", self.large_ops.clone()),
            ("unsupported", self.unsupported.clone()),
        ];
        writeln!(f, "{}", self.title)?;
        for (heading, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "{heading}:")?;
            for line in lines.iter() {
                writeln!(f, "  {}", line.trim_end())?;
            }
        }
        let learning: Vec<usize> =
            self.rows.iter().filter(|row| row.verdict == "learns").map(|row| row.ty.elements()).collect();
        write!(f, "{} tensors learn, with {} numbers", learning.len(), learning.iter().sum::<usize>())
    }
}
