//! `break`, `continue` and `return`.
//!
//! A recorded block cannot be left early. So a loop's own jumps become flags, and what follows one is guarded by them.

use syn::visit::{self, Visit};
use syn::{Block, Expr, Label, Lifetime, Stmt, parse_quote};

use crate::condition::{binds, hidden};
use crate::convert::{GUARD, PLAIN, is_marked};

/// The jumps that leave some code.
#[derive(Default)]
pub struct Jumps {
    /// The label of each loop or labelled block that has been entered, and whether it is a loop.
    inside: Vec<(Option<Lifetime>, bool)>,
    pub count: usize,
    pub breaks: usize,
}

impl Jumps {
    fn enter(&mut self, label: Option<&Label>, is_loop: bool, expression: &Expr) {
        self.inside.push((label.map(|label| label.name.clone()), is_loop));
        visit::visit_expr(self, expression);
        self.inside.pop();
    }

    fn leaves(&self, label: Option<&Lifetime>) -> bool {
        !self.inside.iter().any(|(own, is_loop)| {
            label.map_or(*is_loop, |label| own.as_ref().is_some_and(|own| own.ident == label.ident))
        })
    }
}

impl Visit<'_> for Jumps {
    fn visit_item(&mut self, _: &syn::Item) {}

    fn visit_expr(&mut self, expression: &Expr) {
        match expression {
            Expr::Closure(_) | Expr::Async(_) => return,
            Expr::While(inner) => return self.enter(inner.label.as_ref(), true, expression),
            Expr::ForLoop(inner) => return self.enter(inner.label.as_ref(), true, expression),
            Expr::Loop(inner) => return self.enter(inner.label.as_ref(), true, expression),
            Expr::Block(inner) => return self.enter(inner.label.as_ref(), false, expression),
            Expr::Return(_) => self.count += 1,
            Expr::Continue(jump) => self.count += usize::from(self.leaves(jump.label.as_ref())),
            Expr::Break(jump) if self.leaves(jump.label.as_ref()) => {
                (self.count, self.breaks) = (self.count + 1, self.breaks + 1)
            }
            _ => {}
        }
        visit::visit_expr(self, expression);
    }
}

pub fn in_block(block: &Block) -> Jumps {
    let mut jumps = Jumps::default();
    jumps.visit_block(block);
    jumps
}

/// A loop's body with flags for its jumps, or `None` if it has one that cannot be a flag.
pub fn flagged(body: &Block, label: Option<&Label>) -> Option<Block> {
    let mut body = body.clone();
    replace_in_block(&mut body, label);
    (in_block(&body).count == 0).then_some(body)
}

/// Says whether it has replaced a jump.
fn replace_in_block(block: &mut Block, label: Option<&Label>) -> bool {
    let is_jump = |statement: &mut Stmt| {
        if let Stmt::Expr(expression, _) = statement { replace(expression, label) } else { false }
    };
    let Some(at) = block.stmts.iter_mut().position(is_jump) else { return false };
    let mut rest = Block { stmts: block.stmts.split_off(at + 1), ..block.clone() };
    if !rest.stmts.is_empty() {
        replace_in_block(&mut rest, label);
        block.stmts.push(guarded(&rest));
    }
    true
}

/// Runs a block unless a jump has been passed in this trip.
pub fn guarded(block: &Block) -> Stmt {
    let guard = hidden(GUARD);
    let skip = hidden("__skip");
    parse_quote!(#[#guard] if #skip #block;)
}

fn replace(statement: &mut Expr, label: Option<&Label>) -> bool {
    let is_own = |target: &Option<Lifetime>| {
        target.as_ref().is_none_or(|target| label.is_some_and(|label| label.name.ident == target.ident))
    };
    let stop = hidden("__stop");
    let skip = hidden("__skip");
    *statement = match statement {
        Expr::Break(jump) if is_own(&jump.label) && jump.expr.is_none() => parse_quote!({
            #stop = ::polyreme::converted::Flag::new(true);
            #skip = ::polyreme::converted::Flag::new(true);
        }),
        Expr::Continue(jump) if is_own(&jump.label) => {
            parse_quote!({ #skip = ::polyreme::converted::Flag::new(true); })
        }
        Expr::Block(inner) if inner.label.is_none() => return replace_in_block(&mut inner.block, label),
        Expr::If(branch) if !binds(&branch.cond) && !is_marked(&branch.attrs, PLAIN) => {
            let otherwise = branch.else_branch.as_mut().is_some_and(|(_, otherwise)| replace(otherwise, label));
            return replace_in_block(&mut branch.then_branch, label) | otherwise;
        }
        _ => return false,
    };
    true
}
