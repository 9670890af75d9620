//! Checks a run's feeds and scope against what its program declares.

use std::sync::Arc;

use crate::device::Device;
use crate::ir::{Effect, Operation, Part, Program, Variable, VariableId};
use crate::{Array, Result, Scope, bail, ensure};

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

/// Makes sure that the scope has an array of the variable's type.
pub(super) fn provide(
    scope: &mut Scope,
    variable: &Variable,
    needs_value: bool,
    streamed_on: Option<&Arc<dyn Device>>,
) -> Result<()> {
    let Variable { name, ty, part, .. } = variable;
    if streamed_on.is_some_and(|device| scope.is_resident(name, ty, device)) && scope.parts.get(name) == part.as_ref() {
        return Ok(());
    }
    scope.bring_home(name)?;
    let variables = &mut scope.variables;
    match (scope.parts.get(name), part) {
        (held, wanted) if held == wanted.as_ref() => {}
        (Some(_), None) if !needs_value => _ = (scope.parts.remove(name), variables.remove(name)),
        (None, Some(part @ Part { whole, elements })) => {
            if let Some(array) = variables.get_mut(name) {
                ensure!(
                    array.ty() == *whole,
                    Invalid,
                    "the variable {name:?} must be {whole}, but the scope holds {}",
                    array.ty()
                );
                let bytes = &array.bytes()[elements.start * ty.dtype.size()..][..ty.bytes()];
                *array = Array::from_bytes(ty.dtype, &[elements.len()], bytes)?;
                scope.parts.insert(name.clone(), part.clone());
            }
        }
        _ => bail!(
            Invalid,
            "another program has shared the variable {name:?} out among the replicas; get it from the scope and set it again"
        ),
    }
    match variables.get(name) {
        Some(array) if array.is_of(ty) => {}
        _ if !needs_value => _ = variables.insert(name.clone(), Array::zeros(ty.dtype, &ty.shape.sizes())?),
        Some(array) => bail!(Invalid, "the variable {name:?} must be {ty}, but the scope holds {}", array.ty()),
        None => bail!(Invalid, "the variable {name:?} has no value; run the start-up program first, or feed it"),
    }
    Ok(())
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
