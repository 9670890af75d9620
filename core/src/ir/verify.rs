//! The typing rules of nodes, and the verifier that holds a whole program to them.

use super::undecided::either;
use super::{Block, Dim, Input, Node, Operation, Origin, Program, Type, Value, Variable};
use crate::{DType, Result, bail, ensure};

/// Names an op with its operands and origin, for errors.
pub fn describe(name: &str, operands: &[&Type], origin: &Origin) -> String {
    format!("{name}({}){origin}", list(operands))
}

fn list(types: &[&Type]) -> String {
    types.iter().map(|ty| ty.to_string()).collect::<Vec<_>>().join(", ")
}

/// The types that a node gives, or why it is wrong.
pub(super) fn infer(
    operation: &Operation,
    operands: &[Value],
    blocks: &[Block],
    types: &[Type],
    inputs: &[Input],
    variables: &[Variable],
) -> Result<Vec<Type>> {
    let types_of = |values: &[Value]| values.iter().map(|value| &types[value.index()]).collect::<Vec<&Type>>();
    let owned = |types: &[&Type]| types.iter().map(|&ty| ty.clone()).collect::<Vec<Type>>();
    let outputs = match (operation, &types_of(operands)[..], blocks) {
        (Operation::Compute(op) | Operation::Collective(op), operands, []) => op.infer(operands)?,
        (Operation::Constant(array), [], []) => vec![array.ty()],
        (Operation::Input(index), [], []) => vec![inputs[*index].ty.clone()],
        (Operation::Load(id), [], []) => vec![variables[id.0].ty.clone()],
        (Operation::Store(id), [value], []) => {
            let Variable { name, ty, .. } = &variables[id.0];
            ensure!(ty.agrees_with(value), Invalid, "the variable {name:?} holds {ty}");
            Vec::new()
        }
        (Operation::Gradients, [loss, sources @ ..], []) => {
            ensure!(loss.rank() == 0, Invalid, "the loss must be a scalar; take its mean or sum");
            let floats = loss.dtype.is_float() && sources.iter().all(|source| source.dtype.is_float());
            ensure!(floats, Invalid, "only floats have gradients");
            owned(sources)
        }
        (Operation::Cond, [predicate, passed @ ..], [on_true, on_false]) => {
            expect_predicate(&[predicate])?;
            for block in blocks {
                expect_same(&types_of(&block.arguments), passed, "a block's arguments and what is passed")?;
            }
            let first = types_of(&on_true.results);
            let second = types_of(&on_false.results);
            ensure!(
                first.len() == second.len(),
                Invalid,
                "its branches give ({}) and ({})",
                list(&first),
                list(&second)
            );
            first.into_iter().zip(second).map(|(first, second)| either(first, second)).collect()
        }
        (Operation::Go, passed, [block]) => {
            expect_same(&types_of(&block.arguments), passed, "a block's arguments and what is passed")?;
            let touched =
                block.nodes.iter().flat_map(Node::effects).next().map(|effect| &variables[effect.variable().0].name);
            ensure!(
                touched.is_none(),
                Invalid,
                "a go block would race for the variable {:?}; load it before the block, or use a channel",
                touched.expect("checked")
            );
            Vec::new()
        }
        (Operation::Communicate(what), operands, []) => what.infer(operands)?,
        (Operation::While, passed, [condition, body]) | (Operation::Rewind, passed, [condition, body, _]) => {
            expect_predicate(&types_of(&condition.results))?;
            for block in blocks {
                expect_same(&types_of(&block.arguments), passed, "a block's arguments and what is passed")?;
            }
            let state = &passed[..body.results.len().min(passed.len())];
            expect_same(state, &types_of(&body.results), "the state before and after a trip")?;
            let back = blocks.get(2).map_or(Vec::new(), |back| types_of(&back.results));
            expect_same(
                &passed[passed.len().saturating_sub(back.len())..],
                &back,
                "what is carried before and after a trip",
            )?;
            owned(&[state, &back].concat())
        }
        _ => bail!(Invalid, "it cannot have {} inputs and {} blocks", operands.len(), blocks.len()),
    };
    outputs.iter().try_for_each(Type::check_size)?;
    Ok(outputs)
}

fn expect_predicate(types: &[&Type]) -> Result<()> {
    let single = matches!(types, [ty] if ty.dtype == DType::Bool && ty.shape.iter().all(|&dim| dim == Dim::Fixed(1)));
    ensure!(single, Invalid, "the condition must be a single bool, not {}", list(types));
    Ok(())
}

fn expect_same(a: &[&Type], b: &[&Type], what: &str) -> Result<()> {
    let same = a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.agrees_with(b));
    ensure!(same, Invalid, "{what} must have the same types, not ({}) and ({})", list(a), list(b));
    Ok(())
}

impl Program {
    /// Checks that each value is defined once, is used only later in its own block, and has the type that its node
    /// gives.
    pub fn verify(&self) -> Result<()> {
        self.verify_block(&self.main, &mut vec![None; self.types.len()], &mut 0)
    }

    /// `owners` holds the number of the block that defines each value so far, and `blocks` counts them.
    fn verify_block(&self, block: &Block, owners: &mut [Option<usize>], blocks: &mut usize) -> Result<()> {
        *blocks += 1;
        let own = Some(*blocks);
        let define = |owners: &mut [Option<usize>], values: &[Value]| {
            for value in values {
                ensure!(owners[value.index()].is_none(), Invalid, "{value} is defined twice");
                owners[value.index()] = own;
            }
            Ok(())
        };
        let check = |owners: &[Option<usize>], values: &[Value], origin: &Origin| {
            for value in values {
                let visible = owners.get(value.index()) == Some(&own);
                ensure!(visible, Invalid, "{value} is used{origin} outside its block, or before it is defined");
            }
            Ok(())
        };
        define(owners, &block.arguments)?;
        for node in &block.nodes {
            check(owners, &node.inputs, &node.origin)?;
            for inner in &node.blocks {
                self.verify_block(inner, owners, blocks)?;
            }
            let name = || describe(node.operation.name(), &self.types_of(&node.inputs), &node.origin);
            let types = infer(&node.operation, &node.inputs, &node.blocks, &self.types, &self.inputs, &self.variables)
                .map_err(|error| error.context(format!("cannot apply {}", name())))?;
            let declared = self.types_of(&node.outputs);
            ensure!(types.iter().eq(declared.iter().copied()), Invalid, "{} does not give {}", name(), list(&declared));
            define(owners, &node.outputs)?;
        }
        check(owners, &block.results, &Origin::default())
    }
}

#[cfg(test)]
mod tests {
    use crate::DType;
    use crate::ir::{Builder, Program, Type};
    use crate::ops::Unary;

    fn refusal(spoil: impl FnOnce(&mut Program)) -> String {
        let mut b = Builder::new();
        let x = b.feed("x", Type::fixed(DType::F32, &[2])).unwrap();
        let y = b.apply(Unary::Exp, &[x]).unwrap();
        let mut program = b.finish(&[y]).unwrap();
        spoil(&mut program);
        program.verify().unwrap_err().to_string()
    }

    #[test]
    fn broken_programs_are_refused() {
        assert_eq!(refusal(|p| p.main.nodes.swap(0, 1)), "%0 is used outside its block, or before it is defined");
        assert_eq!(refusal(|p| p.main.nodes.push(p.main.nodes[1].clone())), "%1 is defined twice");
        assert_eq!(refusal(|p| p.types[1].dtype = DType::F64), "exp(f32[2]) does not give f64[2]");
    }

    #[test]
    fn a_value_cannot_leave_its_block() {
        let mut b = Builder::new();
        let predicate = b.scalar(DType::Bool, 1.0);
        let mut inner = None;
        b.cond(
            predicate,
            |b| Ok(vec![*inner.insert(b.scalar(DType::F32, 1.0))]),
            |b| Ok(vec![b.scalar(DType::F32, 2.0)]),
        )
        .unwrap();
        assert!(b.apply(Unary::Neg, &[inner.unwrap()]).unwrap_err().to_string().contains("has ended"));
        assert!(b.finish(&[inner.unwrap()]).unwrap_err().to_string().contains("outside its block"));
    }
}
