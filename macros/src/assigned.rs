//! Finds the variables that some code changes and does not declare: those that a loop carries and a branch gives.

use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{BinOp, Block, Expr, Pat, UnOp};

/// Methods of the standard library that change their receiver. The macro cannot know about others.
const MUTATING: &str = "push push_str push_back push_front pop pop_back pop_front insert remove extend append clear \
    truncate swap reverse sort fill drain retain next iter_mut get_mut last_mut first_mut";

/// A variable, or a field of one.
#[derive(Clone)]
pub struct Place {
    pub expression: Expr,
    /// Whether it is only changed through a method or an index, so that it may be a reference that is not `mut`.
    pub indirect: bool,
}

impl Place {
    pub fn name(&self) -> String {
        self.expression.to_token_stream().to_string().replace(' ', "")
    }
}

#[derive(Default)]
pub struct Assigned {
    /// The names that have been declared inside, innermost last.
    declared: Vec<String>,
    found: Vec<Place>,
}

impl Assigned {
    /// In the order of their first change. A field is left out if the whole is there.
    pub fn finish(self) -> Vec<Place> {
        let names: Vec<String> = self.found.iter().map(Place::name).collect();
        let is_covered = |at: usize| {
            names.iter().enumerate().any(|(other, name)| {
                if *name == names[at] { other < at } else { names[at].starts_with(&format!("{name}.")) }
            })
        };
        self.found.into_iter().enumerate().filter(|&(at, _)| !is_covered(at)).map(|(_, place)| place).collect()
    }

    /// Visits something in whose scope the names of `pattern` are declared.
    pub fn scoped(&mut self, pattern: Option<&Pat>, visit: impl FnOnce(&mut Self)) {
        let outer = self.declared.len();
        if let Some(pattern) = pattern {
            self.visit_pat(pattern);
        }
        visit(self);
        self.declared.truncate(outer);
    }

    fn change(&mut self, target: &Expr, indirect: bool) {
        match target {
            Expr::Tuple(tuple) => tuple.elems.iter().for_each(|part| self.change(part, indirect)),
            Expr::Array(array) => array.elems.iter().for_each(|part| self.change(part, indirect)),
            Expr::Struct(literal) => literal.fields.iter().for_each(|field| self.change(&field.expr, indirect)),
            Expr::Paren(inner) => self.change(&inner.expr, indirect),
            Expr::Index(index) => self.change(&index.expr, true),
            _ => match (root(target), target) {
                (Some(name), _) if !self.declared.contains(&name) => {
                    self.found.push(Place { expression: target.clone(), indirect })
                }
                (None, Expr::Field(field)) => self.change(&field.base, true),
                _ => {}
            },
        }
    }
}

/// The variable of which an expression is a field, or what it refers to.
fn root(place: &Expr) -> Option<String> {
    match place {
        Expr::Path(path) => {
            path.path.get_ident().map(ToString::to_string).filter(|name| !name.starts_with(char::is_uppercase))
        }
        Expr::Field(field) => root(&field.base),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => root(&unary.expr),
        _ => None,
    }
}

fn is_compound(operator: &BinOp) -> bool {
    let text = operator.to_token_stream().to_string();
    text.ends_with('=') && !["==", "!=", "<=", ">="].contains(&text.as_str())
}

impl Visit<'_> for Assigned {
    fn visit_block(&mut self, block: &Block) {
        self.scoped(None, |this| visit::visit_block(this, block));
    }

    /// A name is declared only after its first value, which may use the one that it shadows.
    fn visit_local(&mut self, local: &syn::Local) {
        if let Some(init) = &local.init {
            self.visit_local_init(init);
        }
        self.visit_pat(&local.pat);
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        self.declared.push(pattern.ident.to_string());
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_arm(&mut self, arm: &syn::Arm) {
        self.scoped(None, |this| visit::visit_arm(this, arm));
    }

    fn visit_item(&mut self, _: &syn::Item) {}

    fn visit_expr(&mut self, expression: &Expr) {
        match expression {
            Expr::Assign(assign) => self.change(&assign.left, false),
            Expr::Binary(binary) if is_compound(&binary.op) => self.change(&binary.left, false),
            Expr::Reference(reference) if reference.mutability.is_some() => self.change(&reference.expr, false),
            Expr::MethodCall(call) if MUTATING.split_whitespace().any(|method| call.method == method) => {
                self.change(&call.receiver, true)
            }
            Expr::Let(binding) => {
                self.visit_expr(&binding.expr);
                return self.visit_pat(&binding.pat);
            }
            Expr::If(branch) => {
                self.scoped(None, |this| {
                    this.visit_expr(&branch.cond);
                    this.visit_block(&branch.then_branch);
                });
                if let Some((_, otherwise)) = &branch.else_branch {
                    self.visit_expr(otherwise);
                }
                return;
            }
            Expr::ForLoop(each) => {
                self.visit_expr(&each.expr);
                return self.scoped(Some(&each.pat), |this| this.visit_block(&each.body));
            }
            Expr::While(_) | Expr::Closure(_) => return self.scoped(None, |this| visit::visit_expr(this, expression)),
            _ => {}
        }
        visit::visit_expr(self, expression);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(code: &str) -> String {
        let mut assigned = Assigned::default();
        assigned.visit_expr(&syn::parse_str(code).unwrap());
        assigned.finish().iter().map(Place::name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_loop_carries_what_it_assigns_and_not_what_it_only_reads_or_creates() {
        assert_eq!(assigned("while x < 10 { i = i + x; x = x + 1 }"), "i x");
        assert_eq!(assigned("while x < limit { let mut t = x * k; t = t + 1; x = t; x = x + 1; }"), "x");
    }

    #[test]
    fn a_shadow_hides_a_variable_only_where_it_is_in_scope() {
        assert_eq!(assigned("{ let mut x = f(); x = 1; }"), "");
        assert_eq!(assigned("{ x = 1; let mut x = 2; { let mut y = { z = 1; 2 }; y = 3; } y = 4; }"), "x z y");
        assert_eq!(assigned("{ let x = { x = 1; 2 }; }"), "x");
        assert_eq!(assigned("if let Some(mut a) = o { a = 1; b = 2 } else { a = 3 }"), "b a");
        assert_eq!(
            assigned(
                "{ for (mut a, _) in v { a = 1 } match m { Some(mut b) => b = 1, None => c = 1 } f(|mut d| { d = 1; e \
                 = 1 }) }"
            ),
            "c e"
        );
    }

    #[test]
    fn every_way_to_change_a_variable_counts() {
        assert_eq!(
            assigned(
                "{ (a, [b, _]) = f(); c += 1; swap(&mut d, &mut e); v[0].x = 1; w.push(1); *r = 1; q.len(); p <= 1; }"
            ),
            "a b c d e v w *r"
        );
        assert_eq!(assigned("{ self.h = 1; s.a = 1; s = 2; s2.a = 1; fn inner() { n = 1 } }"), "self.h s s2.a");
    }

    #[test]
    fn nested_loops_and_branches_pass_their_variables_out() {
        assert_eq!(
            assigned("while a { let mut j = 0; while j < 3 { j = j + 1; if c { x = 1 } else { y = 2 } } }"),
            "x y"
        );
    }
}
