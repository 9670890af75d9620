//! Rewrites a condition so that it works on tensors and on plain values alike.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote_spanned};
use syn::spanned::Spanned;
use syn::{BinOp, Expr, Ident, UnOp};

/// A name that the user's code cannot see.
pub fn hidden(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Whether it binds a pattern, and so is plain Rust whatever its types.
pub fn binds(condition: &Expr) -> bool {
    match condition {
        Expr::Let(_) => true,
        Expr::Binary(binary) => binds(&binary.left) || binds(&binary.right),
        _ => false,
    }
}

/// An expression of type `Test`.
pub fn test(condition: &Expr) -> TokenStream {
    let span = condition.span();
    let whole = || quote_spanned!(span=> ::polyreme::converted::Condition::test(&(#condition))?);
    let binary = match condition {
        Expr::Paren(inner) => return test(&inner.expr),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Not(_)) => {
            let inner = test(&unary.expr);
            return quote_spanned!(span=> #inner.negated()?);
        }
        Expr::Binary(binary) => binary,
        _ => return whole(),
    };
    let left = &binary.left;
    let right = &binary.right;
    let method = match binary.op {
        BinOp::And(_) | BinOp::Or(_) => return join(test(left), matches!(binary.op, BinOp::Or(_)), test(right), span),
        BinOp::Lt(_) => "less",
        BinOp::Le(_) => "less_equal",
        BinOp::Gt(_) => "greater",
        BinOp::Ge(_) => "greater_equal",
        BinOp::Eq(_) => "equal",
        BinOp::Ne(_) => "not_equal",
        _ => return whole(),
    };
    let method = format_ident!("{method}", span = binary.op.span());
    quote_spanned!(span=> ::polyreme::converted::Pair(&(#left), &(#right)).#method()?)
}

/// `||` if `decisive` is true, and else `&&`. The right side is left out when the left is known to decide.
pub fn join(left: TokenStream, decisive: bool, right: TokenStream, span: Span) -> TokenStream {
    let first = hidden("first");
    let second = hidden("second");
    quote_spanned!(span=> ({
        let #first = #left;
        let #second = if #first.is(#decisive) { None } else { Some(#right) };
        #first.join(#decisive, #second)?
    }))
}
