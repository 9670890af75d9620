//! The order in which the parts of a sum are added.
//!
//! The tree of N shards cuts off the largest power of two below N, and so on down. A replica adds up the whole
//! subtrees that it has, and those are its parts. So the additions are the same wherever the shards lie.

use std::collections::BTreeMap;
use std::ops::Range;

/// A binary tree over parts, each of which a member of a group holds. A member's parts are neighbours.
#[derive(Debug)]
pub(crate) struct Tree {
    pub holders: Vec<usize>,
    pub root: Branch,
}

#[derive(Debug)]
pub(crate) struct Branch {
    pub parts: Range<usize>,
    pub height: usize,
    pub halves: Option<Box<[Branch; 2]>>,
    /// Its parts, with those of its halves dealt between one another. If their slices of a tensor lie in this order,
    /// those that one part acts for are neighbours at every height, and travel as one message.
    pub order: Vec<usize>,
    /// For each of its parts, the one in the other half that acts for it.
    deputies: Vec<usize>,
}

impl Branch {
    /// Grows a branch over `range`. `middle` says where a range is cut, unless it is one part.
    fn grow(range: Range<usize>, leaves: &mut Vec<usize>, middle: &impl Fn(&Range<usize>) -> Option<usize>) -> Self {
        let first = leaves.len();
        let Some(at) = middle(&range) else {
            leaves.push(range.start);
            return Self { parts: first..first + 1, height: 0, halves: None, order: vec![first], deputies: Vec::new() };
        };
        let halves = [range.start..at, at..range.end].map(|half| Self::grow(half, leaves, middle));

        let mut deputies = vec![0; leaves.len() - first];
        let mut ranked = Vec::new();
        for (own, other) in [(&halves[0].order, &halves[1].order), (&halves[1].order, &halves[0].order)] {
            for (position, &part) in own.iter().enumerate() {
                deputies[part - first] = other[position * other.len() / own.len()];
                ranked.push((position * other.len(), part));
            }
        }
        ranked.sort_unstable();
        Self {
            parts: first..leaves.len(),
            height: 1 + halves[0].height.max(halves[1].height),
            halves: Some(Box::new(halves)),
            order: ranked.into_iter().map(|(_, part)| part).collect(),
            deputies,
        }
    }

    /// The part of the other half that acts for one of its own.
    pub fn deputy(&self, part: usize) -> usize {
        self.deputies[part - self.parts.start]
    }
}

impl Tree {
    /// The fixed tree of shards, of which member `m` has `first[m]..first[m + 1]`.
    pub fn of_shards(first: &[usize]) -> Self {
        let holder = |shard: usize| first.partition_point(|&first| first <= shard) - 1;
        let mut leaves = Vec::new();
        let middle = |range: &Range<usize>| {
            (holder(range.start) != holder(range.end - 1)).then(|| range.start + range.len().next_power_of_two() / 2)
        };
        let root = Branch::grow(0..first[first.len() - 1], &mut leaves, &middle);
        Self { holders: leaves.into_iter().map(holder).collect(), root }
    }

    /// A part for each member, joined within a process first, then within a host. `homes` has each one's host and rank.
    pub fn local_first(homes: &[[usize; 2]]) -> Self {
        let mut holders: Vec<usize> = (0..homes.len()).collect();
        holders.sort_by_key(|&member| homes[member]);
        let key = |part: usize| [homes[holders[part]][0], homes[holders[part]][1], part];
        let middle = |range: &Range<usize>| {
            (0..3).find_map(|level| {
                let borders: Vec<usize> =
                    range.clone().skip(1).filter(|&at| key(at)[level] != key(at - 1)[level]).collect();
                borders.get(borders.len() / 2).copied()
            })
        };
        let root = Branch::grow(0..homes.len(), &mut Vec::new(), &middle);
        Self { holders, root }
    }

    pub fn parts_of(&self, member: usize) -> Range<usize> {
        let first = self.holders.iter().position(|&holder| holder == member).expect("each member has a part");
        first..first + self.holders[first..].iter().take_while(|&&holder| holder == member).count()
    }
}

/// One replica's terms of a sum, added as they come.
pub(crate) struct Terms<T> {
    /// The number of all shards, if the terms keep to their tree. If not, they are added in turn.
    tree: Option<usize>,
    /// For the first shard of each subtree so far: the shard after its last, and its sum unless all are empty.
    parts: BTreeMap<usize, (usize, Option<T>)>,
}

impl<T> Terms<T> {
    pub fn new(tree: Option<usize>) -> Self {
        Self { tree, parts: BTreeMap::new() }
    }

    pub fn add<E>(
        &mut self,
        shard: usize,
        mut term: Option<T>,
        mut plus: impl FnMut(T, T) -> Result<T, E>,
    ) -> Result<(), E> {
        let mut own = shard..shard + 1;
        loop {
            let are_halves = |left: Range<usize>, end: usize| {
                let whole = 2 * left.len();
                self.tree.is_none_or(|all| {
                    whole.is_power_of_two() && left.start.is_multiple_of(whole) && end == all.min(left.start + whole)
                })
            };
            let left = self.parts.range(..own.start).next_back().map(|(&start, &(end, _))| start..end);
            let left = left.filter(|left| left.end == own.start && are_halves(left.clone(), own.end));
            let right =
                self.parts.get(&own.end).filter(|(end, _)| are_halves(own.clone(), *end)).map(|(end, _)| own.end..*end);
            let Some(other) = left.or(right) else { break };
            term = match (self.parts.remove(&other.start).and_then(|part| part.1), term) {
                (Some(a), Some(b)) => Some(plus(a, b)?),
                (a, b) => a.or(b),
            };
            own = own.start.min(other.start)..own.end.max(other.end);
        }
        self.parts.insert(own.start, (own.end, term));
        Ok(())
    }

    /// How many shards have come.
    pub fn shards(&self) -> usize {
        self.parts.iter().map(|(start, (end, _))| end - start).sum()
    }

    pub fn parts(&self) -> impl Iterator<Item = &Option<T>> {
        self.parts.values().map(|part| &part.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(branch: &Branch, parts: &[String]) -> String {
        match &branch.halves {
            Some(halves) => format!("({} {})", written(&halves[0], parts), written(&halves[1], parts)),
            None => parts[branch.parts.start].clone(),
        }
    }

    fn order(shards: usize, members: usize) -> String {
        let first: Vec<usize> = (0..=members).map(|member| (member * shards).div_ceil(members)).collect();
        let parts = first.windows(2).flat_map(|own| {
            let mut terms = Terms::new(Some(shards));
            let plus = |a, b| Ok::<_, ()>(format!("({a} {b})"));
            (own[0]..own[1]).for_each(|shard| terms.add(shard, Some(shard.to_string()), plus).unwrap());
            terms.parts().flatten().cloned().collect::<Vec<_>>()
        });
        written(&Tree::of_shards(&first).root, &parts.collect::<Vec<_>>())
    }

    #[test]
    fn shards_are_added_in_one_order_on_any_number_of_members() {
        assert_eq!(order(7, 1), "(((0 1) (2 3)) ((4 5) 6))");
        for shards in 1..40 {
            (2..=shards).for_each(|members| assert_eq!(order(shards, members), order(shards, 1)));
        }
    }

    #[test]
    fn a_process_adds_before_its_host_does_and_a_host_before_the_job() {
        let tree = Tree::local_first(&[[0, 0], [0, 0], [0, 0], [1, 1], [0, 2], [1, 3]]);
        let members: Vec<String> = tree.holders.iter().map(usize::to_string).collect();
        assert_eq!(written(&tree.root, &members), "((((0 1) 2) 4) (3 5))");
    }
}
