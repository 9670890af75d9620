use polyreme_core::Result;
use polyreme_core::reader::Dataset;
use polyreme_formats::table::{self, Legend, Table};

use crate::contents;

pub const CLEAN: &str = "width,label,height\n1.5,cat,2\n-0.25,dog,1e3\n3,cat,4\n";

fn read(bytes: impl AsRef<[u8]>) -> Result<Table> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    table::read(file.path(), "label")
}

fn all(table: &Table) -> Vec<String> {
    let arrays = table.arrays().unwrap();
    contents(&arrays, &(0..arrays.len()).collect::<Vec<_>>())
}

#[test]
fn files_as_people_save_them_give_the_clean_result() -> Result<()> {
    let clean = read(CLEAN)?;
    assert_eq!(all(&clean), ["features f32[2] [1.5, 2.0, -0.25, 1000.0, 3.0, 4.0]", "label i64[] [0.0, 1.0, 0.0]"]);
    let texts = [
        format!("\u{feff}{CLEAN}"),
        format!("# {CLEAN}"),
        format!("Unnamed: 0,{}", CLEAN.trim().replace('\n', "\n7,")),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replacen("cat", "\u{ff43}at", 1),
        CLEAN.replace(',', " , "),
        CLEAN.replace('\n', "\n\n,,\n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace("label", " Label ").replacen("cat", "Cat ", 1),
        CLEAN.replace(',', ";").replace('.', ","),
        format!("\"{}\"", CLEAN.trim().replace(',', "\",\"").replace('\n', "\"\n\"")),
        format!("Pets, by size; 2026\nlabel\n\n{CLEAN}"),
        format!("sep=;\nPets, cats, dogs, and others;;\n{}", CLEAN.replace(',', ";")),
        CLEAN
            .lines()
            .enumerate()
            .map(|(row, line)| format!("{},{line}\n", if row == 0 { String::new() } else { row.to_string() }))
            .collect(),
    ];
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let table = read(&bytes)?;
        assert_eq!((all(&table), &table.legend), (all(&clean), &clean.legend), "{}", String::from_utf8_lossy(&bytes));
    }
    Ok(())
}

#[test]
fn a_last_row_of_sums_is_refused_and_a_large_sample_is_not() {
    let rows = "a,b,label\n1.5,20,3\n2.5,30,4\n3.5,40,5\n4.5,50,6\n";
    for sums in ["12,140,18", "12.004,140,18", "12,35,18"] {
        let error = read(format!("{rows}{sums}\n\n")).err().unwrap().to_string();
        assert!(error.contains("its last row holds the sums"), "{error}");
    }
    for sample in ["12,35,4", "100,900,70"] {
        assert!(read(format!("{rows}{sample}\n")).is_ok());
    }
    assert!(read("a,label\n1,0\n1,0\n2,1\n4,0\n8,1\n16,1\n").is_ok());
}

#[test]
fn labels_are_classes_or_real_numbers() -> Result<()> {
    assert_eq!(all(&read("a,label\n1,2.0\n2,-100\n")?)[1], "label i64[] [2.0, -100.0]");
    assert_eq!(all(&read("a;label\n1;2\n2;0,1\n")?)[1], "label f64[] [2.0, 0.1]");
    assert_eq!(all(&read("a,label\n1,TRUE\n2,false\n")?)[1], "label i64[] [1.0, 0.0]");
    Ok(())
}

#[test]
fn another_file_takes_the_columns_and_classes_of_the_first() -> Result<()> {
    let legend = read(CLEAN)?.legend;
    let other = read("Height,extra,width,label\n7,0,8,dog\n")?.aligned(&legend)?;
    assert_eq!(all(&other), ["features f32[2] [8.0, 7.0]", "label i64[] [1.0]"]);
    for (text, cause) in
        [("width,label\n1,cat\n", "no column \"height\""), ("width,height,label\n1,2,bird\n", "label \"bird\"")]
    {
        assert!(read(text)?.aligned(&legend).err().unwrap().to_string().contains(cause));
    }
    Ok(())
}

#[test]
fn a_class_is_one_however_its_name_or_number_is_written() -> Result<()> {
    let table = read("a,label\n0,1\n0,1.0\n0,Other\n0,other\n0,10\n0,1.10\n0,x\n0,x\n0,x\n")?;
    assert_eq!(table.legend.classes, ["1", "1.10", "10", "other", "x"]);
    assert_eq!(all(&table)[1], "label i64[] [0.0, 0.0, 3.0, 3.0, 2.0, 1.0, 4.0, 4.0, 4.0]");
    assert_eq!(table.labels.as_ref().unwrap().merged(), [["Other", "other"]]);

    let only_numbers = read("a,label\n0,10.0\n0,1\n")?.aligned(&table.legend)?;
    assert_eq!(all(&only_numbers)[1], "label i64[] [2.0, 0.0]");
    Ok(())
}

#[test]
fn a_legend_that_keeps_1_and_1_0_apart_is_followed() -> Result<()> {
    let legend =
        Legend { columns: vec!["a".into()], classes: ["1", "1.0", "x"].map(String::from).into(), ..Legend::default() };
    assert_eq!(all(&read("a,label\n0,1.0\n0,1\n")?.aligned(&legend)?)[1], "label i64[] [1.0, 0.0]");
    Ok(())
}

#[test]
fn what_is_wrong_or_ambiguous_is_named() {
    for (text, cause) in [
        (&b"a,label\r\n1,0\r\n\r\nten,1\r\n"[..], "line 4, column \"a\"\n  \"ten\" is not a number"),
        (b"a,label\ninf,0\n", "\"inf\" is not a finite number"),
        (b"a,label\n1,cat\n2,NA\n", "missing (\"NA\")"),
        (b"a,b,label\n1,,0\n", "line 2, column \"b\"\n  the value is missing"),
        (b"a,b,label\n1,2\n", "line 2, column \"label\""),
        (b"a,label\n1,5,0\n", "line 2 has 3 cells"),
        (b"a,label\n1,0\n2,l\n3,1\n", "line 3, \"l\", is not a number"),
        (b"a\tlabel\n1,234\t0\n", "\"1,234\" on line 2 may be a fraction or thousands"),
        (b"a;label\n1,5;0\n1.234;1\n", "line 2 has \"1,5\" and line 3 has \"1.234\""),
        (b"a,A,label\n1,2,0\n", "\"A\" twice"),
        (b"1,2,0\n3,4,1\n", "no header"),
        (b"a,label\n", "no rows"),
        (b"gr\xf6\xdfe,label\n1,0\n", "not UTF-8"),
    ] {
        let error = read(text).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}
