//! Seeded random models, with random splits of their weights, on random layouts, against the sequential executor.

use polyreme::nn::{Conv, LayerNorm, Linear, RmsNorm, SelfAttention, dropout};
use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Init, Layout, Length, Result, Tensor, Trainer, cond};
use polyreme_core::random::Key;

use crate::places;
use crate::sandbox::{assert_close, noise};

struct Dice {
    key: Key,
    throws: u64,
}

impl Dice {
    fn new(seed: u64) -> Self {
        Self { key: Key::new(seed), throws: 0 }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.throws += 1;
        choices[self.key.bits(self.throws) as usize % choices.len()]
    }
}

fn linear(dice: &mut Dice, name: &str, outputs: usize, x: &Tensor) -> Result<Tensor> {
    let y = Linear::new(name, outputs)
        .bias(dice.pick(&[false, true]))
        .inputs_first(dice.pick(&[false, true]))
        .forward(x)?;
    if let Some(axis) = dice.pick(&[None, None, Some(0), Some(1)]) {
        x.graph().split_weight(&format!("{name}.weight"), axis)?;
    }
    Ok(y)
}

/// From `[batch, 4, features]` to the same with other features.
fn layer(dice: &mut Dice, name: &str, x: &Tensor) -> Result<Tensor> {
    let width = x.size(2)?;
    let wide = dice.pick(&[6, 12, 35, 48, 130]);
    let batch = x.shape()[0];
    match dice.pick(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]) {
        0 => linear(dice, name, wide, x)?.tanh(),
        1 => {
            let inner = dropout(&linear(dice, name, wide, x)?.gelu()?, 0.2)?;
            x + linear(dice, &format!("{name}.down"), width, &inner)?
        }
        2 => {
            let parts = linear(dice, name, 2 * wide, x)?.split(2, &[wide; 2])?;
            parts[0].silu()? * &parts[1]
        }
        3 => SelfAttention::new(name, 3).causal(true).forward(&linear(dice, &format!("{name}.in"), 12, x)?),
        4 => LayerNorm::new(name).forward(x),
        5 => {
            let heads = linear(dice, name, 24, x)?.reshape(&[batch, 4.into(), 6.into(), 4.into()])?;
            RmsNorm::new(format!("{name}.norm")).forward(&heads)?.transpose(2, 3)?.flatten(2)
        }
        6 => Tensor::concat(&[&linear(dice, name, wide, x)?.softmax(1)?, &x.narrow(2, 1, width - 1)?], 2),
        7 => {
            let y = linear(dice, name, wide, x)?;
            (&y - y.mean(&[2])?.unsqueeze(2)?)? + y.max(&[2])?.unsqueeze(2)?.tanh()?
        }
        8 => {
            let image = x.transpose(1, 2)?.reshape(&[batch, width.into(), 2.into(), 2.into()])?;
            let image = Conv::new(name, 12, 3).padding(1).forward(&image)?.tanh()?;
            let image = Conv::new(format!("{name}.groups"), 12, 1).groups(dice.pick(&[1, 3, 12])).forward(&image)?;
            x.graph().split_weight(&format!("{name}.weight"), dice.pick(&[0, 1]))?;
            image.flatten(2)?.transpose(1, 2)
        }
        9 => {
            let tied = x.graph().parameter(name, &[width, wide], Init::Normal(0.2))?;
            x.graph().split_weight(name, dice.pick(&[0, 1]))?;
            x.matmul(&tied)?.tanh()?.matmul(&tied.transpose(0, 1)?)
        }
        _ => {
            let y = linear(dice, name, wide, x)?;
            let taken = || Linear::new(format!("{name}.taken"), wide).forward(&y.tanh()?);
            cond(&Tensor::scalar(dice.pick(&[false, true])), taken, || Ok(y.clone()))
        }
    }
}

fn layout(dice: &mut Dice) -> (Layout, usize) {
    let members = dice.pick(&[1, 2, 2, 3, 4]);
    let stages = dice.pick(&[1, 1, 2]);
    let replicas = dice.pick(if members * stages > 4 { &[1] } else { &[1, 2, 3] });
    let layout = places(members * stages * replicas).tensor_parallel(members).stages(stages);
    (layout.shard_weights(dice.pick(&[false, true, true])).recompute(dice.pick(&[false, true])), members)
}

/// The last loss, and all weights. The second batch has one row.
fn train(seed: u64, layout: Layout) -> Vec<f64> {
    let model = |x: &Tensor| {
        let dice = &mut Dice::new(seed);
        let mut x = x.clone();
        for number in 0..4 {
            x = layer(dice, &format!("layer{number}"), &x)?;
        }
        let classes = dice.pick(&[7, 515]);
        linear(dice, "head", classes, &x)
    };
    let labels = Vec::from_iter((0..24).map(|at| if at % 5 == 0 { -100 } else { at % 7i64 }));
    let data = Data::from_arrays([("x", noise(seed, &[6, 4, 9])), ("label", Array::new(&[6, 4], &labels).unwrap())]);

    let mut optimizer = Optimizer::sgd(0.05).momentum(0.5).weight_decay(0.01);
    if seed.is_multiple_of(2) {
        optimizer = optimizer.clip_norm(0.5);
    }
    let loader = DataLoader::new(data.unwrap()).batch_size(5);
    let report = Trainer::new(model, optimizer).layout(layout).fit(loader, Length::Steps(3)).unwrap();
    [report.last_step.loss].into_iter().chain(report.weights.iter().flat_map(|(_, array)| array.to_f64s())).collect()
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("TEST_SEEDS").map_or(48, |count| count.parse().unwrap())
}

#[test]
fn any_sharding_gives_what_the_sequential_executor_does() {
    for seed in seeds() {
        let dice = &mut Dice::new(seed + 1000);
        let layout = layout(dice).0.micro_batches(dice.pick(&[1, 1, 2, 3]));
        println!("seed {seed}: {layout:?}");
        assert_close(&train(seed, layout), &train(seed, Layout::new().sequential(true)), 3e-5);
    }
}

#[test]
fn shards_give_one_result_for_each_number_of_members() {
    for seed in seeds() {
        let dice = &mut Dice::new(seed + 2000);
        let (layout, members) = layout(dice);
        let shards = dice.pick(&[3, 4, 5]);
        println!("seed {seed}: {shards} shards on {layout:?}");
        let expected = train(seed, places(members).tensor_parallel(members).shards(shards).sequential(true));
        assert!(train(seed, layout.shards(shards)) == expected);
    }
}
