//! Finds the columns of a table that name its rows, and do not describe them.
//!
//! A model that gets one learns the order of its training file, or is swamped by the size of the numbers.

use polyreme_formats::table::Table;

/// Fewer different numbers than this may be distinct, or lie side by side, by chance.
const ENOUGH: usize = 20;

/// Last words of a name that say that a column identifies something.
const IDENTIFIERS: [&str; 4] = ["id", "uid", "uuid", "guid"];

/// Whole names that do, if each row has a number of its own.
const COUNTERS: [&str; 8] = ["", "index", "idx", "row", "key", "serial", "no", "nr"];

/// Words for the quantities that a table may well have one row for each step of.
const QUANTITIES: [&str; 26] = [
    "x",
    "t",
    "n",
    "k",
    "time",
    "timestamp",
    "timestep",
    "step",
    "epoch",
    "date",
    "year",
    "yr",
    "quarter",
    "month",
    "week",
    "day",
    "hour",
    "minute",
    "second",
    "age",
    "temperature",
    "angle",
    "degree",
    "position",
    "size",
    "count",
];

/// The names of such columns.
pub(super) fn identifiers(table: &Table) -> Vec<&str> {
    let is_only_feature = table.names().len() == 1;
    let found = table.numbers().filter(|(name, numbers)| identifies(name, numbers.iter().copied(), is_only_feature));
    found.map(|(name, _)| name).collect()
}

fn identifies(name: &str, column: impl Iterator<Item = f64>, is_only_feature: bool) -> bool {
    let Some(mut numbers) =
        column.map(|number| (number.fract() == 0.0).then_some(number)).collect::<Option<Vec<f64>>>()
    else {
        return false;
    };
    let rows = numbers.len();
    numbers.sort_by(f64::total_cmp);
    numbers.dedup();
    let is_distinct = numbers.len() == rows && rows > 1;

    let words = words(name);
    let last = words.last().map_or("", String::as_str);
    if IDENTIFIERS.contains(&last) {
        return is_distinct || numbers.len() >= ENOUGH;
    }
    if words.len() <= 1 && COUNTERS.contains(&last) {
        return is_distinct;
    }

    let is_quantity = words.iter().any(|word| QUANTITIES.contains(&word.trim_end_matches('s')));
    let has_no_gap = numbers[numbers.len() - 1] - numbers[0] == (rows - 1) as f64;
    let is_numbered = words.len() > 1 && ["no", "nr", "number"].contains(&last);
    is_distinct && rows >= ENOUGH && !is_quantity && !is_only_feature && (has_no_gap || is_numbered)
}

/// The words of `passenger_id`, `Passenger ID` or `PassengerId`, in lower case.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lower_case = false;
    for character in name.chars() {
        if follows_lower_case && character.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(character);
        follows_lower_case = character.is_lowercase();
    }
    let words = spaced.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(name: &str, number: fn(u32) -> u32) -> bool {
        identifies(name, (0..100).map(|row| number(row).into()), false)
    }

    #[test]
    fn row_numbers_are_found_in_any_order_and_under_any_name() {
        assert!(flags("Id", |row| row + 1));
        assert!(flags("sample", |row| row + 1000));
        assert!(flags("userid", |row| row * 37 % 100));
    }

    #[test]
    fn numbers_with_gaps_or_repeats_are_found_by_their_name() {
        for name in ["ID", "PassengerId", "customer_id", "index", "#", "Serial No."] {
            assert!(flags(name, |row| row * row), "{name}");
        }
        assert!(flags("patient id", |row| row / 3));
    }

    #[test]
    fn honest_features_are_not() {
        for name in ["income", "humid", "price_index", "id_length"] {
            assert!(!flags(name, |row| row * row), "{name}");
        }
        for name in ["Year", "age", "days since start", "x"] {
            assert!(!flags(name, |row| row + 1), "{name}");
        }
        assert!(!flags("has_id", |row| row % 2));
        assert!(!flags("index", |row| row % 50));
        assert!(!identifies("ID", (0..100).map(|row| f64::from(row) / 8.0), false));
        assert!(!identifies("dose", (0..100).map(f64::from), true));
    }
}
