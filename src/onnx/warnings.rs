//! Says where an exported model will not train as its source would.

use std::collections::HashSet;

use super::Onnx;

pub(super) const KEEP_WEIGHTS: &str = "export with optimize=False, or with do_constant_folding=False if dynamo=False";

impl Onnx {
    /// `learning` has the names of the weights that learn.
    pub(super) fn warnings(&self, learning: &HashSet<String>) -> Vec<String> {
        if learning.is_empty() {
            return Vec::new();
        }
        let warnings = [
            self.merged_layers(learning),
            self.copied_weights(learning),
            self.lost_parameters(learning),
            self.lost_detach(),
            self.lost_dropout(),
            self.lost_padding(learning),
            self.lost_biases(learning),
            self.network().momentum_warning(learning),
        ];
        warnings.into_iter().flatten().collect()
    }

    fn merged_layers(&self, learning: &HashSet<String>) -> Option<String> {
        let stacked = self.trainable.stacked();
        let float = stacked.iter().find(|float| !self.untied && learning.contains(&float.names[0]))?;
        let name = &float.names[float.names.len() - 1];
        Some(format!("several layers of a stack share {name:?}; if they only started out equal, pass --untie '*'"))
    }

    fn copied_weights(&self, learning: &HashSet<String>) -> Option<String> {
        let mut copies = self.trainable.copies();
        copies.retain(|(copy, original, _)| learning.contains(&copy.names[0]) || learning.contains(&original.names[0]));
        let (copy, original, _) = copies.first().filter(|_| !self.untied)?;
        let others =
            if copies.len() > 1 { format!(" (inspect shows {} more)", copies.len() - 1) } else { String::new() };
        let original = &original.names[0];
        Some(format!(
            "{:?} is a copy of {original:?}{others}, and will learn apart from it; if they are one weight, pass --tie \
             {original:?}",
            copy.names[0]
        ))
    }

    fn lost_parameters(&self, learning: &HashSet<String>) -> Option<String> {
        let folded = self.trainable.folded_with_norms();
        let mut lost = self.trainable.lost();
        // Beside frozen layers, a folded batch norm is what the user wants.
        if folded.iter().all(|&weight| !learning.contains(weight)) {
            let norms = self.trainable.folded_norms();
            lost.retain(|name| !norms.contains(name));
        }
        if let Some(first) = lost.first() {
            return Some(format!(
                "{} of the model's parameters, such as {first:?}, are no weights of their own in the file, and do not \
                 learn as in PyTorch; export with optimize=False to keep them",
                lost.len()
            ));
        }
        let weight = folded.iter().find(|&&weight| learning.contains(weight))?;
        Some(format!(
            "the exporter has computed {weight:?}, as it does to fold a batch norm into a convolution, so that layer does \
             not train as in PyTorch; {KEEP_WEIGHTS}"
        ))
    }

    fn lost_detach(&self) -> Option<String> {
        Some(format!(
            "the exporter has removed a detach() before {}, so a gradient goes where it does not in PyTorch; export with \
             optimize=False",
            self.trainable.lost_detach()?
        ))
    }

    fn lost_dropout(&self) -> Option<String> {
        Some(format!(
            "the file has no dropout, but {}; if its rate is above 0, export after model.train(), or with \
             training=TrainingMode.TRAINING if dynamo=False",
            self.trainable.sign_of_dropout()?
        ))
    }

    fn lost_padding(&self, learning: &HashSet<String>) -> Option<String> {
        let (float, row) = self.trainable.zero_rows(learning).into_iter().next()?;
        Some(format!(
            "row {row} of {:?} is all zeros, as a padding row is, but can learn like any other; export with dynamo=True, \
             which records padding_idx",
            float.names[0]
        ))
    }

    fn lost_biases(&self, learning: &HashSet<String>) -> Option<String> {
        let layers = self.trainable.layers_without_bias(learning);
        Some(format!(
            "{} of the model's layers, such as {:?}, have no bias in the file, and TensorFlow drops one that is all \
             zeros; if they should have one, export with a bias_initializer such as \"random_normal\"",
            layers.len(),
            layers.first()?
        ))
    }
}
