//! Decides how many callbacks each lane may begin, so that a slow receiver holds up only its own lane.

use std::collections::HashMap;

use hearth_db::CallbackLane;

const MAX_PER_HOST: usize = 256;
const MAX_PER_LANE: usize = 32;

/// Shares the free slots among the lanes that are `due`. `running` has the lane of each attempt that is under way.
///
/// Each slot goes to the org that has the fewest, and there to the lane that has the fewest. An org may have half of
/// what the other orgs leave.
pub fn share<'a>(
    due: &'a [CallbackLane],
    running: impl Iterator<Item = &'a CallbackLane>,
) -> Vec<(CallbackLane, usize)> {
    let mut held = Held::default();
    running.for_each(|lane| held.add(lane));

    let mut granted: HashMap<&CallbackLane, usize> = HashMap::new();
    while let Some(lane) = due.iter().filter(|lane| held.has_room_for(lane)).min_by_key(|lane| held.of(lane)) {
        held.add(lane);
        *granted.entry(lane).or_default() += 1;
    }
    granted.into_iter().map(|(lane, count)| (lane.clone(), count)).collect()
}

#[derive(Default)]
struct Held<'a> {
    total: usize,
    by_org: HashMap<&'a str, usize>,
    by_lane: HashMap<&'a CallbackLane, usize>,
}

impl<'a> Held<'a> {
    fn add(&mut self, lane: &'a CallbackLane) {
        self.total += 1;
        *self.by_org.entry(lane.org()).or_default() += 1;
        *self.by_lane.entry(lane).or_default() += 1;
    }

    /// Returns the slots of the lane's org, and those of the lane itself.
    fn of(&self, lane: &CallbackLane) -> (usize, usize) {
        (self.by_org.get(lane.org()).copied().unwrap_or(0), self.by_lane.get(lane).copied().unwrap_or(0))
    }

    fn has_room_for(&self, lane: &CallbackLane) -> bool {
        let (of_org, of_lane) = self.of(lane);
        let free = MAX_PER_HOST - self.total;
        of_lane < MAX_PER_LANE && of_org < free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lanes(org: &str, count: usize) -> Vec<CallbackLane> {
        (0..count).map(|number| CallbackLane::of_subscription(org, &number.to_string())).collect()
    }

    #[test]
    fn a_lane_that_is_stuck_leaves_room_for_another_of_its_org() {
        let due = lanes("org", 2);
        assert_eq!(share(&due, std::iter::repeat_n(&due[0], MAX_PER_LANE)), [(due[1].clone(), MAX_PER_LANE)]);
    }

    #[test]
    fn one_org_gets_half_of_the_host() {
        let granted = share(&lanes("org", 20), std::iter::empty());
        assert_eq!(granted.iter().map(|(_, count)| count).sum::<usize>(), MAX_PER_HOST / 2);
    }

    #[test]
    fn each_of_many_orgs_gets_some() {
        let due: Vec<_> = (0..100).flat_map(|number| lanes(&number.to_string(), 1)).collect();
        assert_eq!(share(&due, std::iter::empty()).len(), 100);
    }
}
