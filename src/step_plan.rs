//! What a training step would take on each place, for people and for programs to read.

use std::fmt;

use polyreme_core::compiler::format_bytes;
use polyreme_distributed::{PlacePreview, Preview};
use serde_json::json;

/// Each place's part in a step, as the compiler and the planner have it. It prints as a table.
pub struct StepPlan {
    pub(crate) preview: Preview,
    /// Those of the layout, if that has been chosen.
    pub(crate) flags: Option<String>,
}

/// Of a larger job, the table has one place for each stage.
const LISTED: usize = 16;

impl StepPlan {
    /// The functions of the model that run as one op, such as attention and RMS norm, and how often each occurs.
    pub fn large_ops(&self) -> impl Iterator<Item = (&str, usize)> {
        self.preview.large_ops.0.iter().map(|(name, &count)| (name.as_str(), count))
    }

    /// The most memory that each place would take, in bytes.
    pub fn peak_bytes(&self) -> impl Iterator<Item = usize> {
        self.preview.places.iter().map(|place| place.footprint.bytes())
    }

    /// All of it, as `polyreme inspect --json` prints it.
    pub fn to_json(&self) -> String {
        let place = |place: &PlacePreview| {
            let ops = place.footprint.ops.iter();
            let ops =
                ops.map(|(op, load)| (op.clone(), json!({ "launches": load.launches, "traffic_bytes": load.traffic })));
            json!({
                "replica": place.replica,
                "stage": place.stage,
                "member": place.member,
                "rows": place.rows,
                "layers": place.layers,
                "memory_bytes": place.footprint.bytes(),
                "variable_bytes": place.footprint.variables,
                "optimizer_bytes": place.footprint.state,
                "activation_bytes": place.footprint.activations,
                "fits": place.refusal.is_none(),
                "launches": place.footprint.launches(),
                "traffic_bytes": place.footprint.traffic(),
                "sent_bytes": place.sent,
                "ops": serde_json::Map::from_iter(ops),
            })
        };
        let places = Vec::from_iter(self.preview.places.iter().map(place));
        format!("{:#}", json!({ "places": places, "large_ops": self.preview.large_ops.0, "layout": self.flags }))
    }
}

impl fmt::Display for StepPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = &self.preview.places;
        let total: f64 = places.iter().map(|place| place.cost).sum();
        if let Some(flags) = &self.flags {
            writeln!(f, "layout: {flags}")?;
        }
        let has_members = places.iter().any(|place| place.member > 0);
        let heading = if has_members { " member" } else { "" };
        write!(f, "replica  stage{heading}   rows   work  variables  activations  sent a step     memory  layers")?;
        let is_listed = |place: &&PlacePreview| places.len() <= LISTED || place.replica + place.member == 0;
        for PlacePreview { replica, stage, member, rows, layers, cost, footprint, sent, .. } in
            places.iter().filter(is_listed)
        {
            let member = if has_members { format!("{member:7}") } else { String::new() };
            let [variables, activations, sent, memory] =
                [footprint.variables, footprint.activations, *sent, footprint.bytes()].map(format_bytes);
            let work = 100.0 * cost / total;
            write!(
                f,
                "\n{replica:7}{stage:7}{member}{rows:7}{work:6.0}%{variables:>11}{activations:>13}{sent:>13}{memory:>11}"
            )?;
            if let Some(layers) = layers {
                write!(f, "  {}", layers.join(" to ").replace(char::is_control, " "))?;
            }
        }
        if places.len() > LISTED {
            write!(f, "\nthese are the first of each stage, of {} places", places.len())?;
        }
        if let Some(refusal) = places.iter().find_map(|place| place.refusal.as_ref()) {
            write!(f, "\n\n{refusal}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for StepPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepPlan").field("places", &self.preview.places.len()).finish_non_exhaustive()
    }
}
