//! Decides on which of a replica's places each node runs.
//!
//! The forward pass is placed before it is differentiated, so each gradient runs where its op ran. A variable keeps the
//! place that it first gets, for all later programs and batches.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use polyreme_core::ir::{Node, Operation, Program, Value};
use polyreme_core::{Result, ensure};

use crate::mesh::{Capacity, MeshPosition};

/// The stage of each variable, by name.
pub(crate) type Homes = HashMap<String, usize>;

/// A cut is looked for among so many positions, each the narrowest of its neighbours.
const CANDIDATES: usize = 400;
/// What a byte across a cut costs, in nanoseconds of a core: it goes forward, and its gradient comes back.
const TRAFFIC: f64 = 0.5;

/// A weight comes with its gradient and Adam's two states.
const COPIES: usize = 4;

/// The places that share out a weight of one stage.
fn weight_holders(mesh: &MeshPosition) -> usize {
    mesh.member_count() * if mesh.shard_weights { mesh.replica_count() } else { 1 }
}

fn variable<'a>(program: &'a Program, node: &Node) -> Option<&'a String> {
    if let Operation::Load(id) | Operation::Store(id) = node.operation {
        Some(&program.variable(id).name)
    } else {
        None
    }
}

/// Whether each place can make it for itself.
pub(crate) fn is_everywhere(node: &Node) -> bool {
    matches!(node.operation, Operation::Constant(_) | Operation::Input(_))
}

/// Places the nodes before the first gradient: as the user has said, or else in stages of equal cost.
pub(super) fn place_forward(mut program: Program, mesh: &mut MeshPosition) -> Result<Program> {
    let nodes = &program.main().nodes;
    let stages = mesh.stage_count();
    let end = nodes.iter().position(|node| matches!(node.operation, Operation::Gradients)).unwrap_or(nodes.len());
    let mut places: Vec<Option<usize>> = nodes.iter().map(|node| node.place.map(|place| place % stages)).collect();
    if places.iter().all(Option::is_none) && !program.main().communicates() {
        let line = Line::new(&program, end, mesh);
        let ends = line.cut(mesh)?;
        for (number, &at) in line.positions.iter().enumerate() {
            places[at] = Some(ends.partition_point(|&end| end <= number));
        }
        let defers = line.has_room_to_defer(mesh, &ends);
        mesh.placement.defers.get_or_insert(defers);
    }
    follow(&program, &mut places[..end], &mut mesh.placement.homes, false);
    program.place(&places);
    Ok(program)
}

/// Places all nodes that have no place yet.
pub(super) fn place_rest(mut program: Program, homes: &mut Homes) -> Program {
    let mut places: Vec<Option<usize>> = program.main().nodes.iter().map(|node| node.place).collect();
    follow(&program, &mut places, homes, true);
    program.place(&places);
    program
}

/// A node goes where its largest input is; one that has none with a place, to its first user. With `all`, none is left.
fn follow(program: &Program, places: &mut [Option<usize>], homes: &mut Homes, all: bool) {
    let nodes = &program.main().nodes[..places.len()];
    // Channels live on one place, and so do the variables that blocks with channels use in place.
    let is_bound = |node: &Node| node.communicates() || (!node.blocks.is_empty() && !node.effects().is_empty());
    let bound = nodes
        .iter()
        .filter(|node| is_bound(node))
        .flat_map(Node::effects)
        .map(|effect| &program.variable(effect.variable()).name);
    let anchor = bound.clone().find_map(|name| homes.get(name).copied());
    let anchor = anchor
        .or_else(|| nodes.iter().zip(&*places).find_map(|(node, place)| place.filter(|_| is_bound(node))))
        .unwrap_or(0);
    bound.filter(|_| all).for_each(|name| _ = homes.entry(name.clone()).or_insert(anchor));
    let mut made: HashMap<Value, usize> = HashMap::new();
    for (node, place) in nodes.iter().zip(&mut *places) {
        let largest = || {
            node.inputs
                .iter()
                .filter(|input| made.contains_key(input))
                .max_by_key(|&&input| program.bytes(input))
                .map(|input| made[input])
        };
        *place = match variable(program, node) {
            _ if is_everywhere(node) => None,
            _ if all && is_bound(node) => Some(anchor),
            Some(name) => homes.get(name).copied().or(*place).inspect(|&home| _ = homes.insert(name.clone(), home)),
            None => place.or_else(largest),
        };
        made.extend(place.iter().flat_map(|&place| node.outputs.iter().map(move |&output| (output, place))));
    }
    let mut wanted: HashMap<Value, (usize, usize)> = HashMap::new();
    for (at, (node, place)) in
        nodes.iter().zip(&mut *places).enumerate().rev().filter(|(_, (node, _))| !is_everywhere(node))
    {
        *place = place
            .or_else(|| node.outputs.iter().filter_map(|output| wanted.get(output)).min().map(|&(_, place)| place));
        wanted.extend(place.iter().flat_map(|&place| node.inputs.iter().map(move |&input| (input, (at, place)))));
    }
    for (node, place) in nodes.iter().zip(places).filter(|(node, _)| !is_everywhere(node)) {
        let found = variable(program, node).and_then(|name| homes.get(name).copied());
        *place = found
            .or(*place)
            .or_else(|| node.inputs.iter().find_map(|input| made.get(input).copied()))
            .or(all.then_some(0));
        homes.extend(variable(program, node).cloned().zip(*place));
        made.extend(place.iter().flat_map(|&place| node.outputs.iter().map(move |&output| (output, place))));
    }
}

/// The nodes that the inputs pass through, in order.
struct Line {
    positions: Vec<usize>,
    /// Before each node, and at the end: the cost so far, and the bytes that a cut there would have to carry.
    costs: Vec<f64>,
    live: Vec<usize>,
    /// Likewise: the bytes of the weights and of the activations so far.
    held: Vec<[usize; 2]>,
    /// The nodes that are the first to use a variable that has a home, and that home.
    pins: Vec<(usize, usize)>,
}

impl Line {
    fn new(program: &Program, end: usize, mesh: &MeshPosition) -> Self {
        let mut line =
            Self { positions: Vec::new(), costs: vec![0.0], live: Vec::new(), held: vec![[0; 2]], pins: Vec::new() };
        let nodes = &program.main().nodes[..end];
        let mut flowing = HashSet::<Value>::new();
        let mut spans = HashMap::<Value, [usize; 2]>::new();
        let mut loads = HashMap::<Value, (&String, usize)>::new();
        let mut used = HashSet::new();
        for (at, node) in nodes.iter().enumerate() {
            let flows = node.inputs.iter().any(|input| flowing.contains(input));
            flowing.extend(node.outputs.iter().filter(|_| flows || matches!(node.operation, Operation::Input(_))));
            let is_float = |value: &&Value| program.ty(**value).dtype.is_float();
            let mut weights: Vec<(&String, usize)> =
                node.inputs.iter().filter(is_float).filter_map(|input| loads.get(input).copied()).collect();
            if !flows || variable(program, node).is_some() {
                loads.extend(node.outputs.iter().filter_map(|&output| {
                    Some((
                        output,
                        variable(program, node)
                            .map(|name| (name, program.bytes(output)))
                            .or(weights.first().copied())?,
                    ))
                }));
                continue;
            }
            let number = line.positions.len();
            weights.retain(|&(name, _)| used.insert(name));
            line.pins.extend(weights.iter().find_map(|&(name, _)| Some((number, *mesh.placement.homes.get(name)?))));
            let made = node.outputs.iter().filter(|_| program.cost(node) > 0).map(|&output| program.bytes(output));
            line.held.push([
                line.held[number][0] + weights.iter().map(|weight| weight.1).sum::<usize>(),
                line.held[number][1] + made.sum::<usize>(),
            ]);
            for &input in &node.inputs {
                spans.entry(input).and_modify(|span| span[1] = number);
            }
            spans.extend(node.outputs.iter().map(|&output| (output, [number; 2])));
            line.positions.push(at);
            line.costs.push(line.costs[number] + mesh.balance.cost(program, node));
        }
        let mut changes = vec![0isize; line.costs.len() + 1];
        for (value, [first, last]) in spans {
            changes[first + 1] += program.bytes(value) as isize;
            changes[last + 1] -= program.bytes(value) as isize;
        }
        line.live = changes
            .into_iter()
            .scan(0, |live, change| Some(std::mem::replace(live, *live + change) + change))
            .map(|live| live as usize)
            .collect();
        line
    }

    /// About the bytes of a place whose stage has these nodes, and the activations of so many micro-batches.
    fn bytes(&self, mesh: &MeshPosition, nodes: Range<usize>, in_flight: usize) -> usize {
        let [weights, activations] = [0, 1].map(|kind| self.held[nodes.end][kind] - self.held[nodes.start][kind]);
        COPIES * weights / weight_holders(mesh) + in_flight * activations / mesh.member_count()
    }

    /// A stage that puts gradients off holds as many micro-batches as the first, and their gradients too. That must be
    /// far from its memory, because recomputation cannot win it back.
    fn has_room_to_defer(&self, mesh: &MeshPosition, ends: &[usize]) -> bool {
        let starts = [0].iter().chain(ends);
        let mut stages = starts.zip(ends).zip(&mesh.capacities);
        let in_flight = 2 * mesh.stage_count();
        !mesh.recompute && stages.all(|((&start, &end), own)| self.bytes(mesh, start..end, in_flight) < own.memory / 2)
    }

    /// Where each stage ends, such that all fit their memory if they can, and then the dearest stage, with its traffic,
    /// costs least.
    fn cut(&self, mesh: &MeshPosition) -> Result<Vec<usize>> {
        let count = self.positions.len();
        let stages = mesh.stage_count();
        let weights = self.held[count][0] / weight_holders(mesh);
        let room = mesh.capacities.iter().fold(0usize, |room, capacity| room.saturating_add(capacity.memory));
        ensure!(
            weights <= room,
            Setting,
            "the weights alone take {weights} bytes, and the {stages} stages have {room}; use {} stages on such places",
            (COPIES * weights * stages).div_ceil(room.max(1))
        );
        ensure!(count == 0 || count >= stages, Setting, "{count} ops cannot fill {stages} stages; use at most {count}");
        let chunk = count.div_ceil(CANDIDATES.max(2 * stages)).max(1);
        let narrowest = (0..count)
            .step_by(chunk)
            .filter_map(|start| (start..count.min(start + chunk)).min_by_key(|&at| self.live[at]));
        let borders = self.pins.windows(2).filter(|pair| pair[0].1 != pair[1].1).map(|pair| pair[1].0);
        let candidates =
            Vec::from_iter(narrowest.chain(borders).chain([0, count]).collect::<std::collections::BTreeSet<_>>());
        // Where a program uses its variables in another order than the first did, they travel instead.
        let pinned = self.search(mesh, &candidates, &self.pins);
        Ok(pinned.or_else(|| self.search(mesh, &candidates, &[])).unwrap_or_default())
    }

    /// Where each stage ends.
    fn search(&self, mesh: &MeshPosition, candidates: &[usize], pins: &[(usize, usize)]) -> Option<Vec<usize>> {
        // For each candidate: the fullest memory, the dearest stage and the sum of squares of the best way there, and
        // that way.
        let mut best: Vec<Option<([f64; 3], Vec<usize>)>> =
            candidates.iter().map(|&at| (at == 0).then(Default::default)).collect();
        for (stage, &Capacity { speed, memory }) in mesh.capacities.iter().enumerate() {
            let in_flight = if mesh.recompute {
                1
            } else {
                (mesh.stage_count() - stage).min(mesh.shard_count().div_ceil(mesh.replica_count()))
            };
            let allowed = |start: usize, end: usize| {
                pins[pins.partition_point(|pin| pin.0 < start)..]
                    .iter()
                    .take_while(|pin| pin.0 < end)
                    .all(|pin| pin.1 == stage)
            };
            let reach = |&end: &usize| {
                let starts = candidates.iter().zip(&best).filter(|&(&start, _)| start < end && allowed(start, end));
                let ways = starts.filter_map(|(&start, way)| {
                    let ([fullest, dearest, squares], way) = way.as_ref()?;
                    // With the backward pass, a node costs three times its own.
                    let cost = 3.0 * (self.costs[end] - self.costs[start]) / speed
                        + TRAFFIC * (self.live[start] + self.live[end]) as f64;
                    let fullness = self.bytes(mesh, start..end, in_flight) as f64 / memory as f64;
                    Some(([fullest.max(fullness).max(1.0), dearest.max(cost), squares + cost * cost], way))
                });
                ways.min_by(|a, b| a.0.partial_cmp(&b.0).expect("costs are numbers"))
                    .map(|(costs, way)| (costs, [&way[..], &[end]].concat()))
            };
            best = candidates.iter().map(reach).collect();
        }
        best.pop()?.map(|(_, ends)| ends)
    }
}
