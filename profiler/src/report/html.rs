//! The report as one page, which loads nothing and runs no script.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::text::Table;
use super::{Breakdown, Report};
use crate::Curves;

fn table(Table { title, rows }: &Table, picture: Markup) -> Markup {
    html! {
        h2 { (title) }
        (picture)
        div.wide { table {
            tr { @for cell in &rows[0] { th { (cell) } } }
            @for row in &rows[1..] { tr { @for cell in row { td { (cell) } } } }
        } }
    }
}

pub(crate) fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Polyreme: " (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

impl Report {
    /// The page, perhaps with the curves of some runs at its end.
    pub fn html(&self, curves: Option<&Curves>) -> String {
        let [places, path, kernels] = self.tables();
        let legend = html! { p.legend { @for name in Breakdown::NAMES { span { i class=(name) {} (name) } } } };
        let body = html! {
            h1 { (self.headline()) }
            div.verdict {
                p { b { "Bottleneck " } (self.conclusion()) }
                p { b { "Try " } (self.verdict.advice) }
            }
            @for note in &self.notes { p { b { "Note " } (note) } }
            (table(&places, html! { (legend) (self.bars()) }))
            (table(&path, self.timeline.picture(&self.critical_path)))
            (table(&kernels, self.roofline()))
            @for own in &self.traffic_tables() { (table(own, html! {})) }
            @if let Some(curves) = curves { h2 { "Training curves" } (curves.pictures()) }
        };
        page(&self.headline(), body)
    }
}
