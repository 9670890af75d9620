//! The planned, parallel engine against the sequential one, and what both promise about state.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use polyreme_core::communicator::{Communicator, Transfer};
use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Dim, Operation, Type, Value, VariableId};
use polyreme_core::ops::*;
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::{Cpu, Isa};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::{eager_threads, executor, gpu_executors};

/// Builds a random program of square matrices, thick with loads, stores, views and nested blocks.
struct Generator {
    key: Key,
    draws: u64,
    side: usize,
    variables: Vec<VariableId>,
    /// Whether every op has a gradient.
    smooth: bool,
}

impl Generator {
    fn below(&mut self, bound: usize) -> usize {
        self.draws += 1;
        self.key.below(self.draws, bound)
    }

    /// Mostly a recent value, so that many die young and their memory is reused.
    fn pick(&mut self, values: &[Value]) -> Value {
        let reach = if self.below(4) == 0 { values.len() } else { values.len().min(3) };
        values[values.len() - 1 - self.below(reach)]
    }

    fn extend(&mut self, b: &mut Builder, values: &mut Vec<Value>, nodes: usize, depth: usize) -> Result<()> {
        for _ in 0..nodes {
            let x = self.pick(values);
            let y = self.pick(values);
            let which = self.below(self.variables.len());
            let variable = self.variables[which];
            let side = self.side;
            match self.below(if depth < 2 { 16 } else { 14 }) {
                0..=2 => values.push(b.load(variable)?),
                3..=5 => b.store(variable, x)?,
                6 | 7 => values.push(b.apply([Binary::Add, Binary::Sub, Binary::Max][self.below(3)], &[x, y])?),
                8 => values.push(b.apply(Unary::Sin, &[x])?),
                9 => values.push(b.apply(Transpose { axes: vec![1, 0] }, &[x])?),
                10 => values.push(b.apply(Identity { differentiable: true }, &[x])?),
                11 => {
                    let product = b.apply(MatMul::default(), &[x, y])?;
                    values.push(b.apply(Unary::Cos, &[product])?);
                }
                12 => {
                    let means = b.mean(x, &[self.below(2)], true)?;
                    values.push(b.apply(Binary::Sub, &[means, y])?);
                }
                13 if self.smooth => values.push(b.mul(x, y)?),
                13 => {
                    let weights = b.load(variable)?;
                    let settings = b.constant(Array::new(&[3], &[0.1, 1.0, 1.0])?);
                    let updated = b.apply_all(Sgd { momentum: 0.5, weight_decay: 0.0 }, &[weights, x, y, settings])?;
                    b.store(variable, updated[self.below(2)])?;
                    values.extend(updated);
                }
                14 => {
                    let corner =
                        b.apply(Slice::run(0, 0, 1), &[x]).and_then(|row| b.reduce_all(Reduction::Sum, row))?;
                    let predicate = b.with_number(corner, Compare::Less, 0.0)?;
                    let mut other = Self {
                        key: self.key.child(self.draws),
                        draws: 0,
                        side,
                        variables: self.variables.clone(),
                        smooth: self.smooth,
                    };
                    let on_true = |b: &mut Builder| self.block(b, values.clone(), depth);
                    let results = b.cond(predicate, on_true, |b| other.block(b, values.clone(), depth))?;
                    values.extend(results);
                }
                _ => {
                    let zero = b.scalar(DType::I64, 0.0);
                    let trips = self.below(4) as f64;
                    let body = |b: &mut Builder, state: &[Value]| {
                        let count = b.with_number(state[0], Binary::Add, 1.0)?;
                        Ok([vec![count], self.block(b, [values, &state[1..]].concat(), depth)?].concat())
                    };
                    let state =
                        b.while_loop(&[zero, x, y], |b, state| b.with_number(state[0], Compare::Less, trips), body)?;
                    values.extend(&state[1..]);
                }
            }
        }
        Ok(())
    }

    fn block(&mut self, b: &mut Builder, mut values: Vec<Value>, depth: usize) -> Result<Vec<Value>> {
        let nodes = self.below(6);
        self.extend(b, &mut values, nodes, depth + 1)?;
        Ok(vec![self.pick(&values), self.pick(&values)])
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn random_programs_give_the_same_bits(
        seed: u64, smooth: bool, nodes in 1..70usize, side in prop::sample::select(vec![1, 3, 3, 8, 8, 40])
    ) {
        let (mut b, names) = (Builder::new(), ["a", "b", "c"]);
        let variables = names.iter().map(|name| b.variable(name, DType::F32, &[side, side]).unwrap()).collect();
        let mut generator = Generator { key: Key::new(seed), draws: 0, side, variables, smooth };
        let mut values = vec![b.feed("x", Type::fixed(DType::F32, &[side, side])).unwrap()];
        generator.extend(&mut b, &mut values, nodes, 0).unwrap();
        let fetch: Vec<Value> = (0..generator.below(4)).map(|_| generator.pick(&values)).collect();
        let sum = b.reduce_all(Reduction::Sum, values[values.len() - 1]).unwrap();
        let with_gradient = [fetch.clone(), b.gradients(sum, &values[..usize::from(smooth)]).unwrap()].concat();
        let program = b.finish(&fetch).unwrap();
        let matrix = |index: u64| {
            let elements: Vec<f32> = (0..side * side).map(|at| Key::new(index).uniform(at as u64) - 0.5).collect();
            Array::new(&[side, side], &elements).unwrap()
        };
        let history_on = |mut executor: Executor, fetch: &[Value], kept: usize| {
let mut scope = Scope::new();
let mut history = Vec::new();
            (0..).zip(names).for_each(|(index, name)| scope.variables.set(name, matrix(index)));
            for step in 0..3 {
                let outcome = executor.run(&program, &mut scope, &[("x", &matrix(10 + step))], fetch).unwrap();
                history.extend_from_slice(&outcome.values().unwrap()[..kept]);
                history.extend(names.map(|name| scope.variables.get(name).unwrap().unwrap()));
            }
            history
        };
        let history = |engine, fetch: &[Value], kept| history_on(executor(Isa::best(), engine), fetch, kept);
let plain = fetch.len();
let all = with_gradient.len();
        let unchanged =
            history(Engine::Sequential, &fetch, plain) == history(Engine::Sequential, &with_gradient, plain);
        prop_assert!(unchanged, "a gradient changes values or variables of\n{program}");
        let expected = history(Engine::Sequential, &with_gradient, all);
        for engine in [Engine::parallel(1), eager_threads(4), Engine::Parallel { threads: 2, grain: 200 }] {
            prop_assert!(history(engine, &with_gradient, all) == expected, "{engine:?} differs on\n{program}");
        }
        let mut recomputing = Setup::new(Arc::new(Cpu { isa: Isa::best() }), eager_threads(2));
        recomputing.compiler.budget.recomputes_all = true;
        let recomputed = history_on(Executor::new(recomputing).unwrap(), &with_gradient, all);
        prop_assert!(recomputed == expected, "recomputation changes\n{program}");
        // Each program has fused kernels of its own to compile, so a GPU gets only some.
        let gpus = gpu_executors().into_iter().filter(|_| seed % 16 == 0);
        let histories: Vec<_> = gpus.map(|gpu| history_on(gpu, &with_gradient, all)).collect();
        prop_assert!(histories.is_sorted_by(|a, b| a == b), "the GPU's engines differ on\n{program}");
    }
}

fn on_both_engines(test: impl Fn(Executor) -> Result<()>) {
    let cpus = [Engine::Sequential, eager_threads(2)].map(|engine| executor(Isa::best(), engine));
    cpus.into_iter().chain(gpu_executors()).for_each(|executor| test(executor).unwrap());
}

#[test]
fn writes_run_unfetched_and_unneeded_inputs_need_no_feed() {
    on_both_engines(|mut executor| {
        let mut b = Builder::new();
        let counter = b.variable("counter", DType::I64, &[])?;
        let before = b.load(counter)?;
        let after = b.with_number(before, Binary::Add, 1.0)?;
        b.store(counter, after)?;
        let unused = b.feed("unused", Type::fixed(DType::F32, &[2]))?;
        b.apply(Unary::Exp, &[unused])?;
        let program = b.finish(&[])?;
        let mut scope = Scope::new();
        executor.run(&program, &mut scope, &[("counter", &Array::scalar(-1i64))], &[])?;
        let snapshot = scope.variables.get("counter")?;
        assert_eq!(executor.run(&program, &mut scope, &[], &[before, after])?.values()?, [0i64, 1].map(Array::scalar));
        assert_eq!([snapshot, scope.variables.get("counter")?], [0i64, 1].map(|count| Some(Array::scalar(count))));
        Ok(())
    });
}

#[test]
fn one_template_serves_more_shapes_than_the_cache_of_plans_holds() {
    on_both_engines(|mut executor| {
        let mut b = Builder::new();
        let x = b.feed("x", Type::new(DType::F32, &[Dim::Named("batch"), 4.into()][..]))?;
        let pairs = b.apply(Reshape { shape: [Dim::Named("batch"), 2.into(), Dim::Unknown][..].into() }, &[x])?;
        assert_eq!(b.ty(pairs).to_string(), "f32[batch, 2, 2]");
        let count = b.apply(Extent { axes: vec![0, 1] }, &[pairs])?;
        let program = b.finish(&[])?;
        for rows in (2..270).chain(2..40) {
            let outcome = executor.run(
                &program,
                &mut Scope::new(),
                &[("x", &Array::zeros(DType::F32, &[rows, 4])?)],
                &[count],
            )?;
            assert_eq!(outcome.values()?[0].item()?, 2.0 * rows as f64);
        }
        assert_eq!(executor.compiler().templates_made(), 1);
        Ok(())
    });
}

#[test]
fn a_hundred_thousand_ops_need_no_deep_stack() {
    let chain = |mut executor: Executor| {
        let mut b = Builder::new();
        let x = b.feed("x", Type::fixed(DType::F64, &[]))?;
        let y = (0..50_000).try_fold(x, |y, _| b.apply(Binary::Add, &[y, x]))?;
        let fetch = [y, b.gradients(y, &[x])?[0]];
        let outcome = executor.run(&b.finish(&[])?, &mut Scope::new(), &[("x", &Array::scalar(2.0))], &fetch)?;
        assert_eq!(outcome.values()?, [100_002.0, 50_001.0].map(Array::scalar));
        Ok(())
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(move || on_both_engines(chain)).unwrap().join().unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn an_op_that_the_gpu_lacks_runs_on_the_host_with_one_warning() -> Result<()> {
    use polyreme_core::device::{Device, Kernel};
    use polyreme_core::fallback::{FallbackOps, WithFallback};
    use polyreme_core::ops::Op;
    use polyreme_devices::cpu::Cpu;
    use polyreme_devices::cuda::{Cuda, Gpu};

    #[derive(Debug)]
    struct Own;
    impl Op for Own {
        fn name(&self) -> &str {
            "own"
        }
        fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
            Ok(vec![inputs[0].clone()])
        }
    }
    impl Device for Own {
        fn prepare(&self, _: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
            Cpu { isa: Isa::best() }.prepare(&Unary::Neg, inputs, outputs)
        }
    }
    let mut b = Builder::new();
    let fallbacks = FallbackOps::default();
    let x = b.feed("x", Type::fixed(DType::F32, &[]))?;
    let y =
        (0..2).try_fold(x, |x, _| b.apply(Own, &[x]).and_then(|negated| b.with_number(negated, Binary::Mul, 3.0)))?;
    let device = WithFallback {
        device: Arc::new(Cuda::new(Gpu::get(0)?, false)?),
        host: Arc::new(Own),
        fallbacks: fallbacks.clone(),
    };
    let program = b.finish(&[y])?;
    let mut executor = Executor::new(Setup::new(Arc::new(device), Engine::parallel(1)))?;
    for run in 0..4 {
        let fetched =
            executor.run(&program, &mut Scope::new(), &[("x", &Array::scalar(run as f32))], &[y])?.values()?;
        assert_eq!(
            (fetched[0].item()?, fallbacks.take_warnings().len()),
            (9.0 * f64::from(run), usize::from(run == 0))
        );
    }
    Ok(())
}

/// Panics outside of any kernel, once, when it has been polled so many times.
struct Fuse {
    polls_left: AtomicI64,
    is_abandoned: AtomicBool,
}

impl Communicator for Fuse {
    fn prepare(&self, _: &dyn Op, _: &[&Type], _: &[&Type]) -> Result<Arc<dyn Transfer>> {
        unreachable!("the programs have no collectives")
    }

    fn progress(&self) -> Result<()> {
        assert!(self.polls_left.fetch_sub(1, Relaxed) != 0, "the fuse has blown");
        Ok(())
    }

    fn abandon(&self) -> bool {
        self.is_abandoned.store(true, Relaxed);
        false
    }

    fn reset(&self) {}
}

#[test]
fn a_panic_between_kernels_stops_all_workers_and_spares_the_next_run() -> Result<()> {
    for as_fibers in [false, true] {
        let mut b = Builder::new();
        let mut x = b.feed("x", Type::fixed(DType::F32, &[1, 1]))?;
        for _ in 0..4 {
            x = b.apply(MatMul::default(), &[x, x])?;
        }
        if as_fibers {
            let idle = b.nest(&[], |_, _| Ok(Vec::new()))?;
            b.add_capturing(Operation::Go, &[], vec![idle])?;
        }
        let program = b.finish(&[x])?;
        let two = Array::new(&[1, 1], &[2f32])?;

        for polls in 0..4 {
            let fuse = Arc::new(Fuse { polls_left: polls.into(), is_abandoned: false.into() });
            let mut setup = Setup::new(Arc::new(Cpu { isa: Isa::best() }), eager_threads(3));
            setup.communicator = Some(fuse.clone());
            let mut executor = Executor::new(setup)?;
            let mut run = || executor.run(&program, &mut Scope::new(), &[("x", &two)], &[x])?.values()?[0].item();

            assert_eq!(run().unwrap_err().to_string(), "it panicked: the fuse has blown");
            assert!(fuse.is_abandoned.load(Relaxed));
            assert_eq!(run()?, 65536.0);
        }
    }
    Ok(())
}
