//! Programs as text, one node on each line.

use std::fmt::{self, Display, Formatter};

use super::{Block, Operation, Program, Value};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.print_block(f, &self.main, "")
    }
}

impl Program {
    fn print_block(&self, f: &mut Formatter<'_>, block: &Block, indent: &str) -> fmt::Result {
        let plain = |values: &[Value]| values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
        let typed = |values: &[Value]| {
            values.iter().map(|&value| format!("{value}: {}", self.ty(value))).collect::<Vec<_>>().join(", ")
        };
        for node in &block.nodes {
            f.write_str(indent)?;
            if !node.outputs.is_empty() {
                write!(f, "{} = ", typed(&node.outputs))?;
            }
            f.write_str(node.operation.name())?;
            if !node.inputs.is_empty() {
                write!(f, "({})", plain(&node.inputs))?;
            }
            match &node.operation {
                Operation::Compute(op) | Operation::Collective(op) => {
                    op.attributes().map_or(Ok(()), |text| write!(f, " {text}"))?
                }
                Operation::Constant(array) => write!(f, " {array:?}")?,
                Operation::Input(index) => {
                    let input = &self.inputs[*index];
                    write!(f, " {:?}", input.name)?;
                    if let Some(reader) = &input.reader {
                        write!(f, " from {reader:?}")?;
                    }
                }
                Operation::Load(id) | Operation::Store(id) => write!(f, " {:?}", self.variable(*id).name)?,
                _ => {}
            }
            if let Some(name) = &node.origin.name {
                write!(f, "  // {}", name.escape_debug())?;
            }
            writeln!(f)?;
            for inner in &node.blocks {
                writeln!(f, "{indent}  block({}):", typed(&inner.arguments))?;
                self.print_block(f, inner, &format!("{indent}    "))?;
            }
        }
        writeln!(f, "{indent}return ({})", plain(&block.results))
    }
}
