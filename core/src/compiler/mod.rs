//! Takes a program as it was recorded to one that a place can plan and run.
//!
//! The work falls in two halves. The first does all that needs no numbers for the free axes, and its result
//! is kept. [`Compiler::compile`] binds a template to the shapes of one run, and does the rest.

mod budget;
mod large_ops;
mod partitioner;
mod template;

use std::sync::Arc;

pub use budget::{Budget, Fitted, format_bytes};
pub use large_ops::LargeOps;
pub use partitioner::{BATCH, Partitioner, Share};
use template::{Key, Template, Templates};

use crate::device::Device;
use crate::ir::{Axes, AxisSizes, Operation, Position, Program, Type, Value};
use crate::passes::{self, Culprit, Lowered, Pass, Passes, prune, purify};
pub use crate::plan::Footprint;
use crate::{Array, Result};

/// What is asked of the compiler.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// A recorded program.
    pub program: &'a Program,
    /// The values that are wanted of it.
    pub fetch: &'a [Value],
    /// The type of each of its inputs. Those that nothing needs may be missing.
    pub inputs: &'a [Option<Type>],
    /// The rows of the batch of which the readers' inputs hold this place's share.
    pub rows: Option<usize>,
    /// The branches that earlier predicate programs have chosen.
    pub branches: &'a [bool],
}

/// A program in which all axes are fixed, and every op is a view or has a kernel.
pub struct Compiled {
    /// The program.
    pub program: Program,
    /// Whether it only gives the predicate of a `cond` whose branches give different types. The rest can be compiled
    /// once that is known.
    pub is_predicate: bool,
    /// The large ops of the model's forward pass.
    pub large_ops: LargeOps,
}

/// Compiles the programs of one place.
pub struct Compiler {
    /// Where their kernels run.
    pub device: Arc<dyn Device>,
    /// What folds constants.
    pub host: Arc<dyn Device>,
    /// The optional passes.
    pub passes: Passes,
    /// The place's part in a larger layout.
    pub partitioner: Option<Box<dyn Partitioner>>,
    /// The place's memory.
    pub budget: Budget,
    templates: Templates,
    /// The last program that it has put probes on, without them.
    probed: Option<Program>,
}

impl Compiler {
    /// One for a host by itself, with all optional passes.
    pub fn new(host: Arc<dyn Device>) -> Self {
        Self {
            device: host.clone(),
            host,
            passes: Passes::default(),
            partitioner: None,
            budget: Budget::default(),
            templates: Templates::default(),
            probed: None,
        }
    }

    /// How many templates it has made. A new size of a free axis makes none.
    pub fn templates_made(&self) -> usize {
        self.templates.made
    }

    /// The place's program for a request, unless that cannot fit into its memory.
    pub fn compile(&mut self, request: Request) -> Result<Compiled> {
        let mut compiled = self.compile_replica(request)?;
        if let Some(partitioner) = &self.partitioner
            && let Some(stage) = partitioner.stage()
        {
            compiled.program = partitioner.cut(&compiled.program, stage)?;
        }
        if request.program.is_probed && !compiled.is_predicate {
            let probed = passes::probe(&compiled.program)?;
            self.probed = Some(std::mem::replace(&mut compiled.program, probed));
        }
        let Fitted { program, refusal } = self.finish(compiled.program)?;
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        Ok(Compiled { program, ..compiled })
    }

    /// What made the first NaN or infinity on this place, in the run of a [probed](Program::probed) program that has
    /// `fetched` these. With `has_learnt`, steps have come before it.
    pub fn culprit(&self, fetched: &[Array], has_learnt: bool) -> Option<Culprit> {
        passes::culprit(self.probed.as_ref()?, fetched, has_learnt)
    }

    /// The program of all the places of a replica together.
    pub fn compile_replica(&mut self, request: Request) -> Result<Compiled> {
        let shares = match &self.partitioner {
            Some(partitioner) => partitioner.shares(request)?,
            None => vec![Share { position: Position::default(), inputs: request.inputs.to_vec() }],
        };
        let mut programs = Vec::new();
        let mut is_predicate = false;
        let mut large_ops = LargeOps::default();
        for share in &shares {
            let bound = self.bound(request, share).map_err(|error| share.explain(error))?;
            is_predicate = bound.is_predicate;
            large_ops = bound.large_ops;
            programs.push(bound.program);
        }
        let program = match &mut self.partitioner {
            Some(partitioner) => partitioner.merge(request, programs)?,
            None => programs.remove(0),
        };
        Ok(Compiled { program, is_predicate, large_ops })
    }

    /// Makes a place's piece ready for its device and its memory.
    pub fn finish(&self, program: Program) -> Result<Fitted> {
        let program = passes::expand_unsupported(program, &*self.device)?;
        let program = self.device.tune(program, self.passes)?;
        self.fit(program)
    }

    /// The stages that work on symbolic sizes.
    fn template(&mut self, request: Request, share: &Share, axes: Arc<Axes>) -> Result<Template> {
        let mut program = prune(request.program.fetching(request.fetch)?);
        program.position = share.position;
        if let Some(partitioner) = &self.partitioner {
            program = partitioner.mark(program)?;
        }

        let Lowered { program, is_predicate } = passes::lower(&program, &share.inputs, axes.clone(), request.branches)?;
        let mut program = self.recognize(passes::factor_adapters(prune(program))?)?;
        let large_ops = LargeOps::of(&program);

        if self.passes.has(Pass::Simplify) {
            program = prune(passes::simplify(&program, &*self.host)?);
        }
        if self.passes.bf16 {
            program = passes::join_biases(&program)?;
        }
        if let Some(partitioner) = &mut self.partitioner {
            program = partitioner.place(program)?;
        }

        let program = self.differentiate(program)?;
        Ok(Template { program, is_predicate, large_ops, axes })
    }

    /// Puts large ops and safe forms in place of functions that are spelled out.
    fn recognize(&self, mut program: Program) -> Result<Program> {
        if passes::has_second_derivative(&program) {
            program = passes::expand_all(program)?;
        } else if self.passes.has(Pass::Recognize) {
            program = passes::recognize(&program, &*self.host)?;
        }
        passes::stabilize(program)
    }

    /// Takes the gradients. Under `bf16`, activations are marked before that, so that their gradients are narrow too.
    fn differentiate(&self, mut program: Program) -> Result<Program> {
        if self.passes.bf16 {
            program = passes::mark_activations(&program)?;
        }
        if program.contains(|node| matches!(node.operation, Operation::Gradients)) {
            program = prune(passes::differentiate(&purify(program)?)?);
            program = passes::join_losses(program)?;
        }
        if self.passes.bf16 {
            program = passes::narrow(&program)?;
        }
        Ok(program)
    }

    /// The program for one share of the batch, from a template that is kept or new.
    fn bound(&mut self, request: Request, share: &Share) -> Result<Compiled> {
        let sizes = passes::axis_sizes(request.program, &share.inputs)?;
        let key = Key::new(request, share);
        if let Some(template) = self.templates.find(&key, &sizes)
            && let Ok(compiled) = template.bind(&share.inputs, &sizes)
        {
            return Ok(compiled);
        }
        let (template, compiled) = self.most_general(request, share, &sizes)?;
        self.templates.keep(key, template);
        Ok(compiled)
    }

    /// The template with as many free axes as its ops allow, and that template bound to `sizes`.
    fn most_general(&mut self, request: Request, share: &Share, sizes: &AxisSizes) -> Result<(Template, Compiled)> {
        let mut axes = Arc::new(Axes::new(sizes.clone(), |name| share.leaves_free(name)));
        loop {
            let attempt = self.template(request, share, axes.clone()).and_then(|template| {
                let compiled = template.bind(&share.inputs, sizes)?;
                Ok((template, compiled))
            });
            // Branches whose types differ as symbols may have the same types as numbers.
            let is_complete = attempt.as_ref().is_ok_and(|(template, _)| !template.is_predicate);
            if is_complete || axes.free().is_empty() {
                return attempt;
            }
            // Any other failure may be that of a shape rule which needs numbers. If not, its message then has them.
            let pinned = axes.pinned();
            axes = if pinned.is_empty() {
                Arc::new(Axes::new(sizes.clone(), |_| false))
            } else {
                Arc::new(Axes::new(sizes.clone(), |name| axes.free().contains(name) && !pinned.contains(name)))
            };
        }
    }
}
