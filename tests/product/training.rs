//! The trainer and its reader, through the library.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{
    Array, DType, Data, DataLoader, Dataset, Evaluator, Event, Field, Length, Loss, Result, Tensor, Trainer,
};

use crate::sandbox::{assert_close, noise};

/// Ten samples of zeros, and a call for each batch that is read.
struct Watched<F>([Field; 2], F);

fn watched(watch: impl Fn(&[usize]) + Send + Sync + 'static) -> DataLoader {
    let fields = [Field::new("x", DType::F32, &[1]), Field::new("label", DType::I64, &[])];
    DataLoader::new(Data::new(Watched(fields, watch))).batch_size(4)
}

impl<F: Fn(&[usize]) + Send + Sync> Dataset for Watched<F> {
    fn fields(&self) -> &[Field] {
        &self.0
    }

    fn len(&self) -> usize {
        10
    }

    fn gather(&self, field: usize, rows: &[usize], _: &mut Array) -> Result<()> {
        if field == 0 {
            self.1(rows);
        }
        Ok(())
    }
}

fn trainer<'a>() -> Trainer<'a> {
    Trainer::new(|x: &Tensor| Linear::new("head", 2).forward(x), Optimizer::sgd(0.1))
}

#[test]
fn each_epoch_has_each_sample_once_in_an_order_of_its_own() -> Result<()> {
    let epochs = |seed, shuffle| -> Result<Vec<Vec<usize>>> {
        let rows = Arc::new(Mutex::new(Vec::new()));
        let seen = rows.clone();
        trainer()
            .seed(seed)
            .fit(watched(move |batch| seen.lock().unwrap().extend(batch)).shuffle(shuffle), Length::Epochs(2))?;
        Ok(rows.lock().unwrap().chunks(10).take(2).map(<[usize]>::to_vec).collect())
    };
    let mut shuffled = epochs(0, true)?;
    let ordered = vec![(0..10).collect::<Vec<_>>(); 2];
    assert!(shuffled == epochs(0, true)? && shuffled != epochs(1, true)? && shuffled[0] != shuffled[1]);
    shuffled.iter_mut().for_each(|epoch| epoch.sort_unstable());
    assert_eq!((shuffled, epochs(0, false)?), (ordered.clone(), ordered));
    Ok(())
}

#[test]
fn the_next_batch_is_read_without_being_asked_for() -> Result<()> {
    let (read, reads) = mpsc::channel();
    let mut seen = 0;
    let trainer = trainer().on_event(|event| {
        let Event::Step(step) = event else { return };
        while seen <= step.step {
            reads.recv_timeout(Duration::from_secs(60)).expect("the reader runs ahead, across epochs too");
            seen += 1;
        }
    });
    trainer.fit(watched(move |_| _ = read.send(())), Length::Steps(7)).map(drop)
}

#[test]
fn a_datasets_panic_is_an_error_with_its_step() {
    let loader = watched(|rows| assert!(!rows.contains(&5), "row 5 is lost")).shuffle(false);
    let error = trainer().fit(loader, Length::Epochs(1)).unwrap_err().to_string();
    assert!(error.contains("step 2") && error.contains("row 5 is lost"), "{error}");
}

#[test]
fn regression_finds_the_line() -> Result<()> {
    let x = noise(0, &[32, 2]);
    let y: Vec<f64> = x.to_f64s().chunks(2).map(|x| 3.0 * x[0] - x[1] + 0.5).collect();
    let data = Data::from_arrays([("x", x), ("label", Array::new(&[32], &y)?)])?;
    let trainer = Trainer::new(|x: &Tensor| Linear::new("line", 1).forward(x), Optimizer::sgd(0.3));
    let weights = trainer.loss(Loss::Mse).fit(DataLoader::new(data), Length::Steps(200))?.weights;
    assert_close(&weights.iter().flat_map(|(_, array)| array.to_f64s()).collect::<Vec<_>>(), &[0.5, 3.0, -1.0], 1e-4);
    Ok(())
}

#[test]
fn evaluation_weighs_batches_by_their_labels() -> Result<()> {
    let logits = Array::new(&[3, 2, 2], &[1f32, 0.0, 1.0, 0.0, 0.0, 2.0, 9.0, 0.0, 0.0, 3.0, 0.0, 3.0])?;
    let evaluate = |loss, labels: Array, size| {
        let data = Data::from_arrays([("x", logits.clone()), ("label", labels)])?;
        Evaluator::new(|x: &Tensor| Ok(x.clone()))
            .loss(loss)
            .run(DataLoader::new(data).batch_size(size).drop_last(true))
    };
    for size in 1..=3 {
        let result = evaluate(Loss::CrossEntropy, Array::new(&[3, 2], &[0i64, 1, 1, -100, -100, -100])?, size)?;
        let expected: f64 = [-1f64, 1.0, -2.0].iter().map(|x| x.exp().ln_1p() / 3.0).sum();
        assert_close(
            &[result.loss, result.accuracy.unwrap(), result.samples as f64],
            &[expected, 2.0 / 3.0, 3.0],
            1e-6,
        );
        assert_close(
            &[evaluate(Loss::Bce, Array::new(&[3, 2, 2], &[true; 12])?, size)?.accuracy.unwrap()],
            &[0.5],
            1e-9,
        );
    }
    Ok(())
}
