//! What a program needs of its variables, and whether a run's feeds are what it declares.

use crate::ir::{Effect, Operation, Program, VariableId};
use crate::{Array, Result, bail, ensure};

/// How a program uses one of its variables.
pub(super) struct Use {
    pub id: VariableId,
    /// Whether the value from before the run can matter.
    pub needs_value: bool,
    pub written: bool,
}

pub(super) fn uses(program: &Program) -> Vec<Use> {
    let mut uses: Vec<Option<Use>> = program.variables.iter().map(|_| None).collect();
    for node in &program.main.nodes {
        for effect in node.effects() {
            let id = effect.variable();
            let needs_value = !matches!(node.operation, Operation::Store(_));
            uses[id.0].get_or_insert(Use { id, needs_value, written: false }).written |= effect == Effect::Write(id);
        }
    }
    uses.into_iter().flatten().collect()
}

pub(super) fn check_feeds(program: &Program, feeds: &[(&str, &Array)]) -> Result<()> {
    let names = || program.inputs.iter().filter(|input| input.reader.is_none()).map(|input| &input.name);
    for (index, &(name, array)) in feeds.iter().enumerate() {
        ensure!(feeds[..index].iter().all(|earlier| earlier.0 != name), Invalid, "{name:?} is fed twice");
        if names().any(|input| input == name) {
            continue;
        }
        let Some(variable) = program.variables.iter().find(|variable| variable.name == name) else {
            let inputs: Vec<&String> = names().collect();
            bail!(Invalid, "the program has no input or variable {name:?} to feed; its inputs are {inputs:?}");
        };
        ensure!(
            array.is_of(&variable.ty),
            Invalid,
            "the variable {name:?} must be {}, but it was fed {}",
            variable.ty,
            array.ty()
        );
    }
    Ok(())
}
