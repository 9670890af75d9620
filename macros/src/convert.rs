//! Rewrites the `if`s and loops of a function.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Block, Expr, ExprForLoop, ExprIf, ItemFn, Label, RangeLimits, ReturnType, parse_quote,
    parse_quote_spanned,
};

use crate::assigned::{Assigned, Place};
use crate::condition::{binds, hidden, join, test};
use crate::jumps::{self, Jumps};

/// The attribute with which the user keeps an `if` or a loop as it is.
pub const PLAIN: &str = "plain";

/// The attribute of an `if` on a flag.
pub const GUARD: &str = "guard";

pub fn is_marked(attributes: &[Attribute], mark: &str) -> bool {
    attributes.iter().any(|attribute| attribute.path().is_ident(mark))
}

pub fn function(function: &mut ItemFn) {
    let mut converter = Converter::default();
    converter.visit_block(&function.block);
    converter.visit_block_mut(&mut function.block);
    function.block.stmts.insert(
        0,
        parse_quote! {
            use ::polyreme::converted::{PlainEqual as _, PlainGreater as _, PlainGreaterEqual as _, PlainLess as _,
                PlainLessEqual as _, PlainNotEqual as _, PlainProbe as _, PlainRange as _, Reborrow as _};
        },
    );
    // What the rewriting leads to is none of the user's doing.
    function.attrs.push(parse_quote!(#[allow(unused_imports, unused_mut, unused_assignments, unused_parens,
        unused_braces, unreachable_code, clippy::unit_arg, clippy::let_unit_value, clippy::double_parens,
            clippy::needless_borrow, clippy::blocks_in_conditions, clippy::diverging_sub_expression)]));
}

#[derive(Default)]
struct Converter {
    /// The variables that are declared without a value, and so cannot be borrowed before their first.
    deferred: Vec<String>,
}

impl Visit<'_> for Converter {
    fn visit_local(&mut self, local: &syn::Local) {
        struct Names<'a>(&'a mut Vec<String>);
        impl Visit<'_> for Names<'_> {
            fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
                self.0.push(pattern.ident.to_string());
            }
        }
        match &local.init {
            Some(init) => self.visit_local_init(init),
            None => Names(&mut self.deferred).visit_pat(&local.pat),
        }
    }
}

impl VisitMut for Converter {
    fn visit_item_mut(&mut self, _: &mut syn::Item) {}

    fn visit_expr_mut(&mut self, expression: &mut Expr) {
        let attributes = match expression {
            Expr::If(inner) => &mut inner.attrs,
            Expr::While(inner) => &mut inner.attrs,
            Expr::ForLoop(inner) => &mut inner.attrs,
            Expr::Loop(inner) => &mut inner.attrs,
            // The rewritten code uses `?`, which a closure that names no result may not allow.
            Expr::Closure(closure) if matches!(closure.output, ReturnType::Default) => return,
            Expr::Async(_) | Expr::Const(_) => return,
            _ => return visit_mut::visit_expr_mut(self, expression),
        };
        let is_plain = is_marked(attributes, PLAIN);
        attributes.retain(|attribute| !attribute.path().is_ident(PLAIN));
        let converted = match &*expression {
            _ if is_plain => None,
            Expr::If(branch) if !binds(&branch.cond) => self.branch(branch.clone()),
            Expr::While(inner) if !binds(&inner.cond) => {
                self.repeat(Some(&inner.cond), &inner.body, inner.label.as_ref())
            }
            Expr::Loop(inner) if jumps::in_block(&inner.body).breaks > 0 => {
                self.repeat(None, &inner.body, inner.label.as_ref())
            }
            Expr::ForLoop(each) => self.each(each),
            _ => None,
        };
        if let Some(converted) = converted {
            return *expression = parse_quote!(#converted);
        }
        visit_mut::visit_expr_mut(self, expression);
        // What stays as it is needs a condition on plain values, and says so at its line if it gets another.
        if let Expr::If(ExprIf { cond, .. }) | Expr::While(syn::ExprWhile { cond, .. }) = expression
            && !is_plain
            && !binds(cond)
        {
            let test = test(cond);
            *cond = parse_quote_spanned!(cond.span()=> ::polyreme::converted::plain(#test));
        }
    }
}

/// The slots of `places`. With no `kind` to check their types now, they are checked when the code runs.
fn slots(places: &[Place], kind: Option<&syn::Ident>) -> Vec<TokenStream> {
    let slot = |place: &Place| {
        let Place { expression, indirect } = place;
        let name = place.name();
        let span = place.expression.span();
        let borrowed = if *indirect {
            quote_spanned!(span=> (#expression).__reborrow())
        } else {
            quote_spanned!(span=> &mut #expression)
        };
        match kind {
            Some(kind) => quote_spanned!(span=> #kind.slot(#name, #borrowed)),
            None => quote_spanned!(span=> ::polyreme::converted::Probe(#name, #borrowed).slot()),
        }
    };
    places.iter().map(slot).collect()
}

impl Converter {
    /// What the code that `visit` is shown assigns, unless that gives a variable its first value.
    fn assigned(&self, visit: impl FnOnce(&mut Assigned)) -> Option<Vec<Place>> {
        let mut assigned = Assigned::default();
        visit(&mut assigned);
        Some(assigned.finish()).filter(|places| !places.iter().any(|place| self.deferred.contains(&place.name())))
    }

    fn branch(&mut self, mut branch: ExprIf) -> Option<TokenStream> {
        let bodies = ExprIf { cond: parse_quote!(true), ..branch.clone() };
        let mut jumps = Jumps::default();
        jumps.visit_expr_if(&bodies);
        let is_guard = is_marked(&branch.attrs, GUARD);
        let places = self.assigned(|assigned| assigned.visit_expr_if(&bodies)).filter(|_| jumps.count == 0)?;
        visit_mut::visit_expr_if_mut(self, &mut branch);
        let ExprIf { cond, then_branch, else_branch, .. } = &branch;
        let [truth, kind, state, first, second] = ["truth", "_kind", "branch", "first", "second"].map(hidden);
        let test = if is_guard { quote!(#cond.is_clear()?) } else { test(cond) };
        let slots = slots(&places, (!is_guard).then_some(&kind));
        let otherwise = else_branch.as_ref().map_or(quote!({}), |(_, otherwise)| quote!(#otherwise));
        Some(quote_spanned!(cond.span()=> {
            let ::polyreme::converted::Test(#truth, #kind) = #test;
            let mut #state = ::polyreme::converted::Branch::new(#truth, &mut [#(#slots),*])?;
            let #first = if #state.takes_first() { Some(#then_branch) } else { None };
            let #second = if #state.takes_second(&mut [#(#slots),*])? { Some(#otherwise) } else { None };
            #kind.finish(#state, &mut [#(#slots),*], #first, #second)?
        }))
    }

    /// A `while`, or with no condition a `loop`.
    fn repeat(&mut self, condition: Option<&Expr>, body: &Block, label: Option<&Label>) -> Option<TokenStream> {
        let breaks = jumps::in_block(body).breaks > 0;
        let flagged = jumps::flagged(body, label)?;
        let (mut condition, span) =
            (condition.cloned().unwrap_or(parse_quote!(true)), condition.map_or(body.span(), Spanned::span));
        let places = self.assigned(|assigned| {
            assigned.visit_expr(&condition);
            assigned.visit_block(body);
        })?;
        self.visit_expr_mut(&mut condition);
        let stop = hidden("__stop");
        let kind = hidden("_kind");
        let test = if breaks {
            join(quote_spanned!(span=> #stop.is_clear()?), false, test(&condition), span)
        } else {
            test(&condition)
        };
        Some(self.trips(span, test, slots(&places, (!breaks).then_some(&kind)), breaks, TokenStream::new(), flagged))
    }

    fn each(&mut self, ExprForLoop { pat, expr, body, label, .. }: &ExprForLoop) -> Option<TokenStream> {
        let (jumps, mut flagged, mut iterator) =
            (jumps::in_block(body), jumps::flagged(body, label.as_ref())?, (**expr).clone());
        let places = self.assigned(|assigned| assigned.scoped(Some(pat), |assigned| assigned.visit_block(body)))?;
        self.visit_expr_mut(&mut iterator);
        let span = expr.span();
        let [items, stop, kind] = ["items", "__stop", "_kind"].map(hidden);
        let (start, mut slots) = match &iterator {
            Expr::Range(syn::ExprRange { start: Some(start), end: Some(end), limits, .. }) => {
                let method = if matches!(limits, RangeLimits::Closed(_)) { quote!(through) } else { quote!(until) };
                (
                    quote_spanned!(span=> ::polyreme::converted::Pair(&(#start), &(#end)).#method()?),
                    slots(&places, Some(&kind)),
                )
            }
            _ if jumps.count > 0 => (quote_spanned!(span=> ::polyreme::converted::Items::new(#iterator)?), Vec::new()),
            _ => return None,
        };
        if jumps.breaks > 0 {
            // A plain iterator goes on after a break that is only recorded.
            let guarded = jumps::guarded(&flagged);
            flagged = parse_quote!({ #guarded });
        }
        slots.push(quote!(#items.slot()));
        let trips = self.trips(
            span,
            quote_spanned!(span=> #items.has_more(&#stop)?),
            slots,
            jumps.breaks > 0,
            quote!(let #pat = #items.item()?;),
            flagged,
        );
        Some(quote!({ let mut #items = #start; #trips }))
    }

    fn trips(
        &mut self,
        span: proc_macro2::Span,
        test: TokenStream,
        mut slots: Vec<TokenStream>,
        breaks: bool,
        head: TokenStream,
        mut body: Block,
    ) -> TokenStream {
        self.visit_block_mut(&mut body);
        let [state, truth, kind, stop, skip] = ["repeat", "truth", "_kind", "__stop", "__skip"].map(hidden);
        slots.extend(breaks.then(|| quote!(::polyreme::converted::Slot::Tensors(&mut #stop))));
        quote_spanned!(span=> {
            let mut #state = ::polyreme::converted::Loop::default();
            let mut #stop = ::polyreme::converted::Flag::new(false);
            loop {
                let ::polyreme::converted::Test(#truth, #kind) = #test;
                if !#state.goes_on(#truth, &mut [#(#slots),*])? {
                    break;
                }
                let mut #skip = #stop.clone();
                #head
                #body
            }
        })
    }
}
