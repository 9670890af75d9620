//! Finds the images of a folder, with their classes or masks.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use polyreme_core::{Result, bail, ensure, error};
use walkdir::WalkDir;

use crate::file;

/// The extensions that are read, and those of other images.
const READ: [&str; 4] = ["jpg", "jpeg", "jfif", "png"];
const UNREAD: [&str; 9] = ["bmp", "gif", "webp", "tif", "tiff", "heic", "avif", "ppm", "pgm"];

/// The names of the folders of a set that has been split, in the order in which they are preferred.
const TRAINING: [&str; 2] = ["train", "training"];
const HELD_OUT: [&str; 5] = ["val", "valid", "validation", "test", "testing"];

/// The files of a folder.
pub struct Listing {
    pub(super) root: PathBuf,
    /// From the root on, in torchvision's order.
    pub(super) files: Vec<PathBuf>,
    /// The mask of each.
    pub(super) masks: Option<Vec<PathBuf>>,
    /// Unless it has masks or no folders.
    pub classes: Option<Classes>,
    /// Of the files that are left out.
    pub warnings: Vec<String>,
}

/// The folders of classes.
pub struct Classes {
    pub(super) names: Vec<String>,
    /// Each file's position among them.
    pub(super) rows: Vec<usize>,
}

/// Whether a file is read as an image, by its name.
pub fn is_image(path: &Path) -> bool {
    READ.contains(&&*file::extension(path))
}

fn is_hidden(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

/// The names of the folders in one, in order.
fn folders(root: &Path) -> Result<Vec<PathBuf>> {
    let entries = root.read_dir().map_err(|cause| error!(System, "cannot read {}\n  {cause}", root.display()))?;
    let is_folder =
        |entry: &std::fs::DirEntry| entry.file_type().is_ok_and(|kind| !kind.is_file() && entry.path().is_dir());
    let names = entries.flatten().filter(is_folder).map(|entry| entry.file_name()).filter(|name| !is_hidden(name));
    let mut names = Vec::from_iter(names.map(PathBuf::from));
    names.sort();
    Ok(names)
}

/// The first of `names` that a folder has, in any letter case.
fn find<'a>(folders: &'a [PathBuf], names: &[&str]) -> Option<&'a PathBuf> {
    names.iter().find_map(|name| folders.iter().find(|folder| folder.as_os_str().eq_ignore_ascii_case(name)))
}

/// If a folder has only such folders as `train` and `val`: the one to train on, and the one to evaluate on.
pub fn split(root: &Path) -> Result<Option<(PathBuf, Option<PathBuf>)>> {
    let folders = folders(root)?;
    let is_part =
        |folder: &PathBuf| TRAINING.iter().chain(&HELD_OUT).any(|name| folder.as_os_str().eq_ignore_ascii_case(name));
    let training = find(&folders, &TRAINING).filter(|_| folders.iter().all(is_part));
    Ok(training.map(|training| (root.join(training), find(&folders, &HELD_OUT).map(|own| root.join(own)))))
}

impl Listing {
    /// That of a folder or of one file. For prediction it has all images, and neither classes nor masks.
    pub fn new(root: &Path, is_for_prediction: bool) -> Result<Self> {
        let mut listing =
            Self { root: root.to_owned(), files: Vec::new(), masks: None, classes: None, warnings: Vec::new() };
        if !root.is_dir() {
            listing.root = root.parent().unwrap_or(root).to_owned();
            listing.files.extend(root.file_name().map(PathBuf::from));
            return Ok(listing);
        }

        let folders = folders(root)?;
        let images = find(&folders, &["images", "image", "imgs", "img"]);
        match images.zip(find(&folders, &["masks", "mask", "annotations", "labels"])) {
            Some((images, masks)) => {
                listing.files = listing.walk(images)?;
                if !is_for_prediction {
                    listing.pair(images, masks)?;
                }
            }
            None => {
                listing.files = listing.walk(Path::new(""))?;
                if !is_for_prediction && listing.files.iter().any(|file| file.components().count() > 1) {
                    listing.sort_into(&folders)?;
                }
            }
        }
        Ok(listing)
    }

    /// Whether it has no image.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The images in a folder of the root. Each folder's own come before those of its folders.
    fn walk(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let walk = WalkDir::new(self.root.join(folder)).follow_links(true).min_depth(1);
        let walk = walk.sort_by(|a, b| {
            (a.file_type().is_dir(), a.path().as_os_str()).cmp(&(b.file_type().is_dir(), b.path().as_os_str()))
        });
        let mut files = Vec::new();
        let mut unread = Vec::new();
        for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry.file_name())) {
            let entry = match entry {
                Ok(entry) => entry,
                // Editors leave hidden links that lead nowhere.
                Err(cause) if cause.path().and_then(Path::file_name).is_some_and(is_hidden) => continue,
                Err(cause) => bail!(Data, "{cause}; mend or remove it"),
            };
            let extension = file::extension(entry.path());
            let own = || entry.path().strip_prefix(&self.root).expect("it lies in there").to_owned();
            if entry.file_type().is_file() && READ.contains(&&*extension) {
                files.push(own());
            } else if UNREAD.contains(&&*extension) {
                unread.push(own());
            }
        }
        self.leave_out(&unread, "are neither JPEG nor PNG");
        Ok(files)
    }

    fn leave_out(&mut self, files: &[PathBuf], why: &str) {
        if let Some(first) = files.first() {
            let root = self.root.display();
            self.warnings.push(format!(
                "{} images in {root}, such as {}, {why}, and are left out",
                files.len(),
                first.display()
            ));
        }
    }

    fn sort_into(&mut self, folders: &[PathBuf]) -> Result<()> {
        let loose = Vec::from_iter(self.files.extract_if(.., |file| file.components().count() == 1));
        self.leave_out(&loose, "lie in the folder of no class");
        let mut rows = Vec::with_capacity(self.files.len());
        for (class, folder) in folders.iter().enumerate() {
            let count = self.files[rows.len()..].iter().take_while(|file| file.starts_with(folder)).count();
            ensure!(count > 0, Data, "the class {folder:?} has no JPEG or PNG file; fill its folder or remove it");
            rows.resize(rows.len() + count, class);
        }
        let names = folders.iter().map(|folder| folder.to_string_lossy().into_owned()).collect();
        self.classes = Some(Classes { names, rows });
        Ok(())
    }

    /// A mask has its image's name, perhaps with `_mask` after it.
    fn pair(&mut self, images: &Path, masks: &Path) -> Result<()> {
        let stem = |file: &Path, folder: &Path| {
            file.strip_prefix(folder).expect("it lies in there").with_extension("").to_string_lossy().to_lowercase()
        };
        let mut by_stem = HashMap::new();
        for mask in self.walk(masks)? {
            if let Some(other) = by_stem.insert(stem(&mask, masks), mask.clone()) {
                bail!(Data, "{} and {} are masks of one name; remove one", other.display(), mask.display());
            }
        }
        let mask_of = |file: &PathBuf| {
            let stem = stem(file, images);
            let found = by_stem.get(&stem).or_else(|| by_stem.get(&format!("{stem}_mask")));
            let missing = || {
                error!(
                    Data,
                    "{} has no mask; put a PNG file of the same name into {masks:?}, or remove it",
                    file.display()
                )
            };
            found.cloned().ok_or_else(missing)
        };
        self.masks = Some(self.files.iter().map(mask_of).collect::<Result<_>>()?);
        Ok(())
    }
}
