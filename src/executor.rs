//! Runs finished programs.

use polyreme_core::error;
use polyreme_core::ir::Value;

use crate::{Array, Canceller, Layout, Outcome, Program, Result, Scope, Tensor};

/// Runs programs. Each is planned when it first meets a set of input shapes; after that, a run allocates nothing,
/// unless it has `go` blocks or channels.
///
/// ```
/// use polyreme::{Array, DType, Executor, Graph, Init, Layout};
///
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, &["batch".into(), 2.into()])?;
/// let y = (x * graph.parameter("scale", &[2], Init::Constant(3.0))?)?;
/// let program = graph.finish()?;
///
/// let mut executor = Executor::new(&Layout::new())?;
/// let mut scope = executor.start(&program)?;
/// let feed = Array::new(&[1, 2], &[1f32, 2.0])?;
/// let fetched = executor.run(&program, &mut scope, &[("x", &feed)], &[&y])?.values()?;
/// assert_eq!(fetched[0].as_slice::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), polyreme::Error>(())
/// ```
pub struct Executor {
    inner: polyreme_core::executor::Executor,
    /// Kept so that a run need not allocate it.
    fetch: Vec<Value>,
}

impl Executor {
    /// An executor with threads of its own.
    pub fn new(layout: &Layout) -> Result<Self> {
        layout.executor(None).map(Self::wrap)
    }

    pub(crate) fn wrap(inner: polyreme_core::executor::Executor) -> Self {
        Self { inner, fetch: Vec::new() }
    }

    /// What stops its runs from another thread.
    pub fn canceller(&self) -> Canceller {
        self.inner.canceller()
    }

    /// Runs the start-up program, and gives a scope in which each variable has its first value.
    pub fn start(&mut self, program: &Program) -> Result<Scope> {
        let mut scope = Scope::new();
        self.inner.run(&program.startup, &mut scope, &[], &[])?;
        program.given.iter().for_each(|(name, array)| scope.set(name, array.clone()));
        Ok(scope)
    }

    /// Runs what `fetch` needs of the main program, and all its writes. A feed that names a variable sets it first.
    pub fn run(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[&Tensor],
    ) -> Result<Outcome<'_>> {
        self.fetch.clear();
        for tensor in fetch {
            let missing = || {
                error!(
                    Invalid,
                    "cannot fetch {tensor:?}: it is eager or of another graph, or was made after the program was \
                     finished"
                )
            };
            self.fetch.push(program.value(tensor).ok_or_else(missing)?);
        }
        self.inner.run(&program.main, scope, feeds, &self.fetch)
    }
}
