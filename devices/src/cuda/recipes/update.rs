//! Optimizer steps and random draws: the ops that read the step's number from memory.

use polyreme_core::DType;
use polyreme_core::ops::{Adam, Distribution, Guarded, Op, Random, Sgd};

use super::{Call, Lanes, Recipe};

const FILE: &str = include_str!("../kernels/update.cu");

impl Recipe<'_> {
    fn random(&mut self, random: &Random) {
        let rows = random.rows.unwrap_or_default();
        let elements_from = |axis: usize| random.shape.sizes().iter().skip(axis).product::<usize>();
        let row = elements_from(rows.axis + 1);
        let draws = self.output(0);
        let call = Call::new("random_draws", include_str!("../kernels/random.cu"))
            .computes_in(DType::F32)
            .constant("IS_NORMAL", (random.distribution == Distribution::Normal).into())
            .reads("state", self.input(0))
            .writes("draws", draws)
            .integer("stream", random.stream as i64)
            .divisor("run", elements_from(rows.axis))
            .integer("before", (rows.before * row) as i64)
            .integer("between", ((rows.before + rows.after) * row) as i64)
            .count("count", draws.elements)
            .each(draws.elements);
        self.launch(call);
    }

    /// Adds what all optimizers take.
    fn update(&mut self, call: Call, is_guarded: bool) {
        let updated = self.inputs.len() - 2;
        let weight = self.input(0);
        let alarm = is_guarded.then(|| self.output(updated));
        if let Some(alarm) = alarm {
            self.zero(alarm);
        }
        let lanes = self.lanes(weight, 0);
        let lanes = Lanes { are_ragged: !weight.elements.is_multiple_of(lanes.count), ..lanes };
        let call = call
            .reads("weight", weight)
            .writes("new_weight", self.output(0))
            .reads("gradient", self.input(updated))
            .reads("settings", self.input(updated + 1))
            .may_write("alarm", alarm)
            .lanes(lanes)
            .count("count", weight.elements)
            // Each block works out the step's corrections, so it gets enough elements to pay for that.
            .each(weight.elements.div_ceil(8));
        self.launch(call);
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    if let Some(random) = op.downcast() {
        recipe.random(random);
        return Some(());
    }
    let update = Guarded::update(op);
    let call = if let Some(sgd) = update.downcast::<Sgd>() {
        let has_velocity = sgd.momentum != 0.0;
        Call::new("sgd", FILE)
            .may_read("velocity", has_velocity.then(|| recipe.input(1)))
            .may_write("new_velocity", has_velocity.then(|| recipe.output(1)))
            .real("momentum", sgd.momentum)
            .real("decay", sgd.weight_decay)
    } else {
        let adam = update.downcast::<Adam>()?;
        Call::new("adam", FILE)
            .reads("mean", recipe.input(1))
            .reads("square", recipe.input(2))
            .writes("new_mean", recipe.output(1))
            .writes("new_square", recipe.output(2))
            .real("mean_beta", adam.betas[0])
            .real("square_beta", adam.betas[1])
            .real("epsilon", adam.epsilon)
            .real("decay", adam.weight_decay)
            .flag("is_decoupled", adam.decoupled)
    };
    recipe.update(call, op.downcast::<Guarded>().is_some());
    Some(())
}
