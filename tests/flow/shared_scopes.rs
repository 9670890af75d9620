//! Several programs on one scope, and a scope that is set back to an earlier state.

use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Executor, Graph, Init, Layout, Program, Result, Scope, Tensor, Weights};

use crate::assert_close;

/// Wide enough that each of two replicas has a slice of a weight's state.
const WIDTH: usize = 5000;

/// A step of Adam on the weights of these names.
fn step(graph: &Graph, x: &Tensor, names: &[&str]) -> Result<()> {
    let mut y = x.clone();
    for name in names {
        y = (y * graph.parameter(name, &[WIDTH], Init::Uniform(1.0))?)?.sin()?;
    }
    Optimizer::adam(0.1).epsilon(1e-3).minimize(&y.mean(&[0])?.sum_all()?)
}

fn program(names: &[&str]) -> Result<Program> {
    let graph = Graph::new();
    step(&graph, &graph.input("x", DType::F32, &["batch".into(), 1.into()])?, names)?;
    graph.finish()
}

fn batch() -> Array {
    Array::new(&[4, 1], &[0.5f32, -1.0, 2.0, 1.5]).unwrap()
}

fn run(executor: &mut Executor, scope: &mut Scope, programs: &[&Program]) -> Result<Weights> {
    for program in programs {
        executor.run(program, scope, &[("x", &batch())], &[])?;
    }
    executor.variables(scope)
}

fn layouts() -> [Layout; 3] {
    let two = Layout::new().places("cpu:0,cpu:1".parse().unwrap());
    [Layout::new(), two.clone(), two.stages(2)]
}

#[test]
fn each_program_brings_the_state_that_is_missing_and_keeps_the_rest() -> Result<()> {
    let names: [&[&str]; 2] = [&["shared"], &["shared", "own"]];
    let turns = [0, 1, 0, 0, 1, 1, 0];
    let eager = Graph::eager();
    for turn in turns {
        step(&eager, &eager.constant(batch()), names[turn])?;
    }

    let programs = [program(names[0])?, program(names[1])?];
    for layout in layouts() {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&programs[0])?;
        let variables = run(&mut executor, &mut scope, &turns.map(|turn| &programs[turn]))?;
        for (name, expected) in eager.weights()?.iter() {
            assert_close(&[variables.get(name).unwrap().to_f64s()], &[expected.to_f64s()]);
        }
    }
    Ok(())
}

#[test]
fn a_scope_that_has_run_goes_back_to_an_earlier_state() -> Result<()> {
    let program = program(&["a", "b", "c"])?;
    for layout in layouts() {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&program)?;
        let earlier = run(&mut executor, &mut scope, &[&program; 2])?;
        let later = run(&mut executor, &mut scope, &[&program; 2])?;

        scope.restore(&earlier)?;
        assert!(executor.variables(&scope)? == earlier);
        assert!(run(&mut executor, &mut scope, &[&program; 2])? == later);
    }
    Ok(())
}

#[test]
fn restored_state_waits_for_a_program_that_has_not_yet_run() -> Result<()> {
    let first = program(&["a"])?;
    let second = program(&["b"])?;
    for layout in layouts() {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&first)?;
        let earlier = run(&mut executor, &mut scope, &[&first, &second])?;
        let later = run(&mut executor, &mut scope, &[&first, &second])?;

        let mut fresh = executor.start(&first)?;
        fresh.restore(&earlier)?;
        assert!(run(&mut executor, &mut fresh, &[&first, &second])? == later);
    }
    Ok(())
}
