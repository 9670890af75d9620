//! Says why a loss or a gradient is not finite, by running the batch again with a probe on every node.

use crate::{Executor, Program, Result, Scope, Tensor};

/// The lines that explain the batch which the readers give next. All ranks must call it together.
pub(super) fn explain(
    executor: &mut Executor,
    program: &Program,
    scope: &mut Scope,
    fetch: &[&Tensor],
    has_learnt: bool,
) -> String {
    match culprit(executor, program, scope, fetch, has_learnt) {
        Ok(Some(description)) => description,
        Ok(None) => "it did not happen again when the batch was run a second time, so no node can be named".to_owned(),
        Err(error) => format!("no node can be named, because the batch could not be run again: {error}"),
    }
}

fn culprit(
    executor: &mut Executor,
    program: &Program,
    scope: &mut Scope,
    fetch: &[&Tensor],
    has_learnt: bool,
) -> Result<Option<String>> {
    let probed = Program { main: program.main.probed(), ..program.clone() };
    executor.run_unsettled(&probed, scope, &[], fetch)?.values()?;
    executor.team.culprit(has_learnt)
}
