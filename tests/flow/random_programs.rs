//! Seeded random programs of loads, stores, branches, loops and optimizers give what eager mode gives.

use polyreme::optim::{Optimizer, Schedule};
use polyreme::{Array, DType, Executor, Graph, Init, Layout, Result, Tensor, Variable, cond, while_loop};
use polyreme_core::random::Key;

const WEIGHTS: [&str; 3] = ["a", "b", "c"];
const RUNS: u64 = 3;
const ROWS: usize = 4;
const WIDTH: usize = 3;

/// Each choice follows from a key of its own, so a branch that eager mode skips changes no other.
struct Generator<'a> {
    graph: &'a Graph,
    batch: &'a Tensor,
    /// Vectors that earlier statements have made, some before a step.
    kept: Vec<Tensor>,
}

fn noise(key: Key, shape: &[usize]) -> Result<Array> {
    let numbers = (0..shape.iter().product::<usize>() as u64).map(|at| f64::from(2.0 * key.uniform(at) - 1.0));
    Array::new(shape, &Vec::from_iter(numbers))
}

impl Generator<'_> {
    fn weight(&self, number: usize) -> Result<Tensor> {
        self.graph.parameter(WEIGHTS[number], &[WIDTH], Init::Array(noise(Key::new(number as u64), &[WIDTH])?))
    }

    fn variable(&self, name: &str) -> Result<Variable> {
        self.graph.variable(name, noise(Key::new(9), &[WIDTH])?)
    }

    fn any_variable(&self, key: Key) -> Result<Variable> {
        self.variable(["a", "b", "u", "v"][key.below(0, 4)])
    }

    /// A vector without control flow.
    fn straight(&self, key: Key, depth: usize) -> Result<Tensor> {
        let inner = |number| self.straight(key.child(number), depth - 1);
        match key.below(0, if depth == 0 { 4 } else { 9 }) {
            0 | 1 => self.weight(key.below(1, WEIGHTS.len())),
            2 => self.any_variable(key.child(0))?.load(),
            3 => Ok(self.kept[key.below(1, self.kept.len())].clone()),
            4 => inner(0)?.detach(),
            5 => (self.batch * inner(0)?)?.tanh()?.mean(&[0]),
            6 => inner(0)? * inner(1)?,
            _ => (inner(0)? + inner(1)?)?.sin(),
        }
    }

    fn predicate(&self, key: Key) -> Result<Tensor> {
        (self.straight(key, 1)? + self.batch.mean(&[0])?)?.sum_all()?.greater(0)
    }

    /// Runs `body` 0 to 2 times, as the batch decides.
    fn repeat(&self, key: Key, first: Tensor, body: impl Fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let count = |number| self.predicate(key.child(number))?.cast(DType::I64);
        let trips = (count(0)? + count(1)?)?;
        Ok(while_loop((trips, first), |(left, _)| left.greater(0), |(left, x)| Ok(((left - 1)?, body(x)?)))?.1)
    }

    fn vector(&self, key: Key) -> Result<Tensor> {
        let straight = |number| self.straight(key.child(number), 2);
        match key.below(0, 4) {
            0 => cond(&self.predicate(key.child(0))?, || straight(1), || straight(2)),
            1 => self.repeat(key.child(0), straight(1)?, |x| (x + straight(2)?)?.sin()),
            _ => straight(0),
        }
    }

    fn statement(&mut self, key: Key) -> Result<()> {
        let store = |number| self.any_variable(key.child(number))?.store(&self.straight(key.child(number + 1), 2)?);
        match key.below(0, 8) {
            0 => store(0),
            1 => cond(&self.predicate(key.child(4))?, || store(0), || store(2)),
            2 => {
                let total = self.variable("u")?;
                let add = |x: Tensor| total.store(&(total.load()? + &x)?.sin()?).and_then(|()| x * self.weight(2)?);
                self.kept.push(self.repeat(key.child(0), self.straight(key.child(1), 1)?, add)?);
                Ok(())
            }
            3 | 4 => {
                self.kept.push(self.vector(key.child(0))?);
                Ok(())
            }
            _ => self.step(key),
        }
    }

    fn step(&self, key: Key) -> Result<()> {
        // The large epsilon keeps Adam from making a step out of a gradient's rounding.
        let optimizer = match key.below(1, 5) {
            0 => Optimizer::sgd(0.1),
            1 => Optimizer::sgd(0.05).momentum(0.8).weight_decay(0.1),
            2 => Optimizer::adam(0.1).epsilon(1e-3),
            3 => Optimizer::adamw(0.05).epsilon(1e-3).weight_decay(0.2).clip_norm(0.5),
            _ => Optimizer::adam(0.1).epsilon(1e-3).schedule(Schedule::Cosine).warmup(2).steps(40),
        };

        let certain = key.below(2, WEIGHTS.len());
        let fit = (self.batch - self.weight(certain)?)?.pow(2)?.mean(&[0])?;
        let loss = (fit + (self.vector(key.child(0))? * self.vector(key.child(1))?)?)?.sum_all()?;
        if key.below(3, 3) == 0 { optimizer.minimize_only(&loss, WEIGHTS[certain]) } else { optimizer.minimize(&loss) }
    }
}

/// Records or runs the program of a seed. It gives all that was kept, and what the variables hold at the end.
fn program(seed: u64, graph: &Graph, batch: &Tensor) -> Result<Vec<Tensor>> {
    let mut generator = Generator { graph, batch, kept: vec![batch.mean(&[0])?] };
    for number in 0..WEIGHTS.len() {
        generator.weight(number)?;
    }
    for statement in 0..6 {
        generator.statement(Key::new(seed).child(statement))?;
    }

    let weights = (0..WEIGHTS.len()).map(|number| generator.weight(number));
    let variables = ["u", "v"].map(|name| generator.variable(name)?.load());
    generator.kept.iter().cloned().map(Ok).chain(weights).chain(variables).collect()
}

fn compare(seed: u64, layout: &Layout) -> Result<()> {
    let recorded = Graph::new();
    let fetch = program(seed, &recorded, &recorded.input("x", DType::F64, &["batch".into(), WIDTH.into()])?)?;
    let finished = recorded.finish()?;
    let mut executor = Executor::new(layout)?;
    let mut scope = executor.start(&finished)?;

    let eager = Graph::eager();
    for run in 0..RUNS {
        let batch = noise(Key::new(seed).child(100 + run), &[ROWS, WIDTH])?;
        let expected = program(seed, &eager, &eager.constant(batch.clone()))?;
        let fetched = executor.run(&finished, &mut scope, &[("x", &batch)], &Vec::from_iter(&fetch))?.values()?;
        for (position, (ours, expected)) in fetched.iter().zip(expected).enumerate() {
            assert_same(&format!("seed {seed}, run {run}, result {position}"), ours, &expected.to_array()?);
        }
    }

    // Eager mode makes an optimizer's state at its first step, so here it is zeros if there has been none.
    for (name, ours) in executor.variables(&scope)?.iter() {
        let expected = eager.variable(name, Array::zeros(ours.dtype(), ours.shape())?)?.load()?;
        assert_same(&format!("seed {seed}, {name}"), ours, &expected.to_array()?);
    }
    Ok(())
}

fn assert_same(what: &str, ours: &Array, expected: &Array) {
    let is_close = ours.iter_f64().zip(expected.iter_f64()).all(|(ours, expected)| (ours - expected).abs() < 1e-9);
    assert!(is_close && ours.shape() == expected.shape(), "{what}: {ours:?} is not {expected:?}");
}

fn compare_all(seeds: std::ops::Range<u64>, layout: Layout) -> Result<()> {
    for seed in seeds {
        compare(seed, &layout).map_err(|error| error.context(format!("seed {seed}")))?;
    }
    Ok(())
}

#[test]
fn on_one_place() -> Result<()> {
    compare_all(0..30, Layout::new().sequential(true))?;
    compare_all(30..90, Layout::new().threads(2))
}

#[test]
fn with_recomputation() -> Result<()> {
    compare_all(90..110, Layout::new().threads(1).recompute(true))
}

#[test]
fn on_replicas() -> Result<()> {
    compare_all(110..140, Layout::new().places("cpu:0,cpu:1".parse()?))
}

#[test]
fn in_stages() -> Result<()> {
    compare_all(140..160, Layout::new().places("cpu:0,cpu:1".parse()?).stages(2).micro_batches(2))
}
