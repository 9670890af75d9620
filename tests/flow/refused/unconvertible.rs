use polyreme::{Result, Tensor, to_static};

#[to_static]
fn returns(x: Tensor) -> Result<Tensor> {
    if x > 0 {
        return Ok(x);
    }
    -x
}

#[to_static]
fn counts(mut x: Tensor) -> Result<usize> {
    let mut trips = 0usize;
    while x < 10 {
        x = (x + 1)?;
        trips += 1;
    }
    Ok(trips)
}

#[to_static]
fn cannot_fail(_x: Tensor) {}

fn main() {}
