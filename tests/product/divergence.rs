//! A loss or a gradient that is not finite stops training at that step, and the node that made it is named.

use polyreme::nn::{Linear, dropout};
use polyreme::optim::Optimizer;
use polyreme::{Data, DataLoader, ErrorKind, Length, Loss, Tensor, Trainer};

use crate::sandbox::{Sandbox, labels, noise};

const UNSAFE: [&str; 5] = [
    "root.onnx --data zeros-class.npz",
    "unguarded.onnx --data plain-class.npz",
    "logarithm.onnx --data plain-class.npz",
    "masked.onnx --data plain-tokens.npz",
    "beside-a-mask.onnx --data plain-class.npz",
];

#[test]
fn the_first_node_is_named_with_advice_that_fits() {
    let sandbox = Sandbox::with_fixtures_in("objectives");
    let mut x = noise(0, &[40, 3]);
    x.as_mut_slice::<f32>().unwrap()[3 * 25] = f32::NAN;
    sandbox.npz("gap.npz", &[("x", x), ("label", labels(40, 2))]);
    sandbox.npz("whole.npz", &[("x", noise(0, &[40, 3])), ("label", labels(40, 2))]);

    let mut calls = Vec::from(UNSAFE.map(|model| format!("train {model} --loss-output y")));
    calls.extend(
        ["--data gap.npz", "--data whole.npz --eval-data gap.npz"]
            .map(|data| format!("train {data} --batch-size 10 --no-shuffle")),
    );
    insta::assert_snapshot!(Vec::from_iter(calls.iter().map(|call| sandbox.refusal(call))).join("\n"));

    let overflow = sandbox.refusal("train --data whole.npz --loss mse --optimizer sgd --lr 1e9 --steps 9");
    assert!(overflow.contains("lower the learning rate"), "{overflow}");
}

#[test]
fn every_layout_names_the_same_node() {
    let sandbox = Sandbox::with_fixtures_in("objectives");
    let layouts = [
        "--executor sequential",
        "--places cpu:0,cpu:1,cpu:2",
        "--places cpu:0,cpu:1 --clip-norm 1",
        "--places cpu:0,cpu:1 --stages 2 --micro-batches 2",
        "--recompute --shards 2 --optimizer sgd",
    ];
    for model in UNSAFE {
        // The numbers that the node is given are those of one shard.
        let cause = |layout: &str| {
            let refusal = sandbox.refusal(&format!("train {model} --loss-output y {layout}"));
            refusal.lines().nth(2).unwrap().split([',']).next().unwrap().to_owned()
        };
        for layout in layouts {
            assert_eq!(cause(layout), cause(""), "{model} {layout}");
        }
    }
}

#[test]
fn the_step_is_run_again_with_its_own_draws() {
    // Only in a step that drops all four elements is there a zero under the logarithm.
    let model = |x: &Tensor| {
        let kept = dropout(&Linear::new("layer", 4).forward(x)?.exp()?, 0.5)?;
        kept.sum(&[1])?.log()
    };
    for seed in 0..3 {
        let loader = DataLoader::new(Data::from_arrays([("x", noise(0, &[5, 2]))]).unwrap()).batch_size(1);
        let trainer = Trainer::new(model, Optimizer::adam(0.01)).loss(Loss::Output(String::new())).seed(seed);
        let error = trainer.fit(loader, Length::Steps(500)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Diverged);
        assert!(error.to_string().contains("the log at tests/product/divergence.rs"), "{error}");
    }
}
