//! Each converted function gives, eagerly and traced, what the same code gives on plain integers.

use polyreme::{Array, Graph, Result, Tensor, to_static};

use crate::{assert_refused, traced};

fn check(function: fn(Tensor) -> Result<Tensor>, plain: fn(i32) -> i32) {
    for n in [-3, 0, 1, 2, 5, 6, 27] {
        assert_eq!(function(Tensor::scalar(n)).unwrap().item().unwrap(), f64::from(plain(n)), "eagerly, of {n}");
        assert_eq!(
            traced(&[Array::scalar(n)], |_, x| Ok(vec![(function(x[0].clone())? + (&x[0] * 0)?)?])).unwrap(),
            [[f64::from(plain(n))]],
            "traced, of {n}"
        );
    }
}

#[test]
fn if_else_as_statement_and_as_value() {
    #[to_static]
    fn function(n: Tensor) -> Result<Tensor> {
        let mut x = Tensor::scalar(100);
        if n < 0 {
            x = (-&n)?;
        } else if n >= 2 && !(n == 5 || 6 == n) {
            x = (&x + &n)?;
        }
        let (a, b) = if 1 <= n { (n.clone(), x) } else { (Tensor::scalar(7), (&n * 2)?) };
        if a != 27 { (&a * 1000)? + &b } else { Ok(b.clone()) }
    }
    check(function, |n| {
        let x = if n < 0 {
            -n
        } else if n >= 2 && n != 5 && n != 6 {
            100 + n
        } else {
            100
        };
        let (a, b) = if n >= 1 { (n, x) } else { (7, 2 * n) };
        if a != 27 { a * 1000 + b } else { b }
    });
}

#[test]
fn nested_ranges_with_shadowing() {
    #[to_static]
    fn function(n: Tensor) -> Result<Tensor> {
        let mut sum = Tensor::scalar(0);
        for i in 1..=n {
            for j in i..n {
                let mut n = (&j * 2)?;
                n = (n + 1)?;
                sum = (sum + n)?;
            }
            for k in 0..2 {
                sum = ((sum + &i)? + k)?;
            }
        }
        sum + n
    }
    check(function, |n| (1..=n).map(|i| (i..n).map(|j| 2 * j + 1).sum::<i32>() + 2 * i + 1).sum::<i32>() + n);
}

#[test]
fn break_and_continue_in_each_kind_of_loop() {
    #[to_static]
    fn function(n: Tensor) -> Result<Tensor> {
        let mut x = n.clone();
        let mut steps = Tensor::scalar(0);
        'collatz: loop {
            if x <= 1 {
                break 'collatz;
            }
            steps = (steps + 1)?;
            if ((&x / 2)? * 2)? == x {
                x = (x / 2)?;
                continue;
            }
            x = ((x * 3)? + 1)?;
        }
        for bonus in [1000, 2000, 4000] {
            if (&n * 1000)? < bonus {
                break;
            }
            steps = (steps + bonus)?;
        }
        while x < 50 {
            x = (x + 20)?;
            if x > n {
                if n > 0 {
                    break;
                }
                steps = (steps - 1)?;
            }
        }
        (x * 10_000)? + steps
    }
    check(function, |n| {
        let mut x = n;
        let mut steps = [1000, 2000, 4000].iter().filter(|&&bonus| n * 1000 >= bonus).sum::<i32>();
        while x > 1 {
            x = if x % 2 == 0 { x / 2 } else { 3 * x + 1 };
            steps += 1;
        }
        while x < 50 && (n <= 0 || x <= n) {
            x += 20;
            steps -= i32::from(x > n && n <= 0);
        }
        x * 10_000 + steps
    });
}

#[test]
fn conditions_on_plain_values_stay_plain() -> Result<()> {
    #[to_static]
    fn function(mut x: Tensor, words: &[&str], log: &mut Vec<String>) -> Result<Tensor> {
        let mut count = 0;
        let label = String::from("done");
        while count < words.len() && words[count] != "stop" {
            count += 1;
            if words[count - 1].is_empty() {
                continue;
            }
            log.push(words[count - 1].to_owned());
            x = (x + 1)?;
        }
        #[allow(clippy::needless_late_init)]
        let factor;
        if count > 2 {
            factor = 2;
        } else {
            factor = 3;
        }
        #[plain]
        if factor == 2 {
            log.push(label)
        } else {
            drop(label)
        }
        for (i, _) in words.iter().enumerate() {
            if i == 3 {
                return x * factor;
            }
        }
        Ok(x)
    }
    let graph = Graph::new();
    let mut log = Vec::new();
    assert_eq!(function(Tensor::scalar(1), &["a", "", "b", "stop"], &mut Vec::new())?.item()?, 6.0);
    function(graph.constant(Array::scalar(1)), &["a", "", "b", "stop"], &mut log)?;
    let program = graph.finish()?.to_string();
    assert!(log == ["a", "b", "done"] && !program.contains("block("), "{log:?}\n{program}");
    Ok(())
}

#[test]
fn what_only_a_trace_can_show_is_an_error_and_never_a_frozen_branch() {
    #[to_static]
    fn reads(x: Tensor) -> Result<Tensor> {
        if x.item()? > 0.0 { -&x } else { &x * 2 }
    }
    #[to_static]
    fn counts(x: Tensor) -> Result<Tensor> {
        let mut count = 0;
        for _ in 0..3 {
            if x > count {
                break;
            }
            count += 1;
        }
        x + count
    }
    #[to_static]
    fn grows(x: Tensor) -> Result<Tensor> {
        let mut all = vec![x.clone()];
        if x > 0 {
            all.push(x.clone());
        }
        Ok(all.remove(0))
    }
    for (function, cause) in [
        (reads as fn(_) -> _, "it is traced"),
        (counts, "`count` changes depends on a traced tensor"),
        (grows, "the number of tensors"),
    ] {
        function(Tensor::scalar(1)).unwrap();
        assert_refused(traced(&[Array::scalar(1)], |_, x| Ok(vec![function(x[0].clone())?])), cause);
    }
}

#[test]
fn what_cannot_be_converted_is_a_compile_error_at_its_line() {
    trybuild::TestCases::new().compile_fail("tests/flow/refused/*.rs");
}
