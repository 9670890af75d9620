//! Ops that a user's crate defines.

use insta::assert_snapshot;
use polyreme::nn::{Linear, dropout};
use polyreme::optim::Optimizer;
use polyreme::{
    Array, Buffers, CustomOp, DType, Data, DataLoader, Executor, Graph, Init, Layout, Length, Result, Tensor,
    TensorType, Trainer,
};

use crate::sandbox::{assert_close, noise};

/// The product of its inputs where the first is positive, and where that is.
struct Gate;

impl CustomOp for Gate {
    fn name(&self) -> &str {
        "gate"
    }

    fn outputs(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(vec![inputs[0].clone(), TensorType::new(DType::Bool, &inputs[0].shape)])
    }

    fn run(&self, buffers: &mut Buffers) -> Result<()> {
        let a = buffers.input::<f32>(0)?;
        let b = buffers.input::<f32>(1)?;
        let products = buffers.output::<f32>(0)?;
        let open = buffers.output::<bool>(1)?;
        assert_eq!(buffers.input_shape(0)?.iter().product::<usize>(), a.len());
        (0..a.len()).filter(|&at| a[at] > 0.0).for_each(|at| (products[at], open[at]) = (a[at] * b[at], true));
        Ok(())
    }

    fn gradient(&self, inputs: &[Tensor], outputs: &[Tensor], gradients: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        let to_first = outputs[1].where_cond(&(&inputs[1] * &gradients[0])?, 0)?;
        Ok(vec![Some(to_first), Tensor::custom(Self, &[&inputs[0], &gradients[0]])?.into_iter().next()])
    }
}

#[test]
fn a_model_with_one_trains_as_it_does_with_built_in_ops_on_any_layout() -> Result<()> {
    let train = |custom: bool, layout: Layout| {
        let model = |images: &Tensor| {
            let [a, b] = ["a", "b"].map(|name| Linear::new(name, 16).forward(&images.flatten(1)?));
            let gated = if custom { Tensor::custom(Gate, &[&a?, &b?])?.remove(0) } else { (a?.relu()? * b?)? };
            Linear::new("head", 10).forward(&gated)
        };
        let trainer = Trainer::new(model, Optimizer::sgd(0.1)).layout(layout);
        trainer.fit(DataLoader::new(Data::digits()).batch_size(21), Length::Steps(8))
    };
    let expected = train(false, Layout::new())?.weights;
    let two = Layout::new().places("cpu:0,cpu:1".parse()?);
    for layout in [Layout::new(), Layout::new().sequential(true), two.clone(), two.stages(2).micro_batches(3)] {
        for ((_, ours), (_, expected)) in train(true, layout)?.weights.iter().zip(expected.iter()) {
            assert_close(&ours.to_f64s(), &expected.to_f64s(), 1e-5);
        }
    }
    Ok(())
}

struct Faulty(fn(&mut Buffers) -> Result<()>);

impl CustomOp for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn run(&self, buffers: &mut Buffers) -> Result<()> {
        self.0(buffers)
    }
}

#[test]
fn its_mistakes_are_errors_that_name_it() -> Result<()> {
    let x = Tensor::from(noise(0, &[2])).requires_grad()?;
    let faults: [fn(&mut Buffers) -> Result<()>; 5] = [
        |buffers| buffers.input::<i64>(0).map(drop),
        |buffers| buffers.input::<f32>(1).map(drop),
        |buffers| buffers.output::<f32>(0).and(buffers.output::<f32>(0)).map(drop),
        |_| panic!("out of luck"),
        |_| Ok(()),
    ];
    let cause = |fault| {
        let error =
            Tensor::custom(Faulty(fault), &[&x]).and_then(|y| y[0].sum_all()?.backward()).unwrap_err().to_string();
        assert!(error.contains("faulty") && error.contains("custom_ops.rs"), "{error}");
        error.lines().last().unwrap().trim().to_owned()
    };
    assert_snapshot!(faults.map(cause).join("\n"), @r"
    it asks for input 0 as i64, but that is f32
    it has no input 1: there are 1, counted from 0
    it asks for output 0 twice; keep the first slice
    it panicked: out of luck
    it has no gradient; implement CustomOp::gradient, or detach its inputs
    ");
    let empty = Tensor::from(Array::zeros(DType::F32, &[0, 3])?);
    assert_eq!(Tensor::custom(Gate, &[&empty, &empty])?[1].shape(), empty.shape());
    Ok(())
}

/// Has this rule for the gradient of its output, which is zero.
struct Ruled(fn(&Tensor) -> Result<Tensor>);

impl CustomOp for Ruled {
    fn name(&self) -> &str {
        "ruled"
    }

    fn run(&self, _: &mut Buffers) -> Result<()> {
        Ok(())
    }

    fn gradient(&self, _: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(self.0(&gradients[0])?)])
    }
}

#[test]
fn a_gradient_rule_may_use_constants_but_cannot_add_inputs_or_state() {
    let recorded = |rule| -> Result<Array> {
        let graph = Graph::new();
        let x = graph.parameter("x", &[2], Init::Constant(1.0))?;
        let gradient = Tensor::custom(Ruled(rule), &[&x])?[0].sum_all()?.gradients(&[&x])?.remove(0);
        let program = graph.finish()?;
        let mut executor = Executor::new(&Layout::new())?;
        let mut scope = executor.start(&program)?;
        Ok(executor.run(&program, &mut scope, &[], &[&gradient])?.values()?[0].clone())
    };
    let eager = |rule| -> Result<Array> {
        let x = Tensor::from(noise(0, &[2])).requires_grad()?;
        Tensor::custom(Ruled(rule), &[&x])?[0].sum_all()?.gradients(&[&x])?[0].to_array()
    };

    let constant: fn(&Tensor) -> Result<Tensor> = |g| g * g.graph().constant(noise(1, &[2]));
    assert_eq!([recorded(constant), eager(constant)], [Ok(noise(1, &[2])), Ok(noise(1, &[2]))]);

    let refused = |rule: fn(&Tensor) -> Result<Tensor>, cause: &str| {
        for result in [recorded(rule), eager(rule)] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains("ruled") && error.contains(cause), "{error}");
        }
    };
    refused(|g| g * g.graph().input("late", DType::F32, &[2.into()])?, "cannot have an input");
    refused(|g| g * g.graph().variable("late", noise(1, &[2]))?.load()?, "cannot have a variable");
    refused(|g| g * g.graph().parameter("x", &[2], Init::Constant(1.0))?, "or a weight");
    refused(|g| Ok(g.graph().read(&DataLoader::new(Data::digits()))?.remove(0)), "cannot have a loader");
    refused(|g| dropout(g, 0.5), "cannot have random draws");
    refused(|g| g.graph().go(|| Ok(())).map(|()| g.clone()), "cannot have a go block");
    refused(|g| g.graph().finish().map(|_| g.clone()), "cannot have a program");
    refused(|g| Ok((g * g)?.sum_all()?.gradients(&[g])?.remove(0)), "cannot take gradients");
}
