//! Folders of images, against torchvision.

use polyreme::{Array, Augmentation, Data, DataLoader, DataOptions, Normalization, Result, Weights, Workers};

use crate::sandbox::{Sandbox, assert_close};

/// All of the first epoch, as one batch.
fn arrays(loader: DataLoader) -> Result<Vec<Array>> {
    let mut loader = loader.batch_size(99).shuffle(false);
    Ok((&mut loader).into_iter().next().unwrap()?.arrays().to_vec())
}

fn largest_difference(actual: &Array, expected: &Array) -> f64 {
    assert_eq!(actual.shape(), expected.shape());
    actual.to_f64s().iter().zip(expected.to_f64s()).map(|(own, other)| (own - other).abs()).fold(0.0, f64::max)
}

#[test]
fn photos_are_within_two_grey_levels_of_torchvisions() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    std::fs::create_dir(sandbox.path("photos/.ipynb_checkpoints")).unwrap();
    for stray in [".DS_Store", "cat/._wide.jpg", "cat/Thumbs.db", "notes.txt"] {
        sandbox.write(&format!("photos/{stray}"), "junk");
    }
    let data = DataOptions::new().image_size(16).normalize(Normalization::imagenet()).open(sandbox.path("photos"))?;
    let batch = arrays(DataLoader::new(data))?;

    let levels = largest_difference(&batch[0], &sandbox.array("expected.npz", "photos.x")) * 0.229 * 255.0;
    assert!(levels < 2.1, "{levels}");
    assert_eq!(batch[1].to_f64s(), sandbox.array("expected.npz", "photos.label").to_f64s());
    assert_eq!(sandbox.warnings("train cnn --data photos --image-size 8 --steps 1"), [""; 0]);
    Ok(())
}

#[test]
fn weights_know_how_their_images_were_prepared() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    sandbox.run("train cnn --data photos --image-size 8 --normalize imagenet --steps 1 --save w.safetensors");
    let images = |options: DataOptions| arrays(DataLoader::new(options.open(sandbox.path("photos"))?));

    let expected = images(DataOptions::new().image_size(8).normalize(Normalization::imagenet()))?;
    assert!(images(DataOptions::saved_with(sandbox.path("w.safetensors"))?)? == expected);
    assert!(images(Weights::load(sandbox.path("w.safetensors"))?.data_options())? == expected);
    Ok(())
}

#[test]
fn masks_are_resized_with_their_images_and_keep_their_numbers() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    let batch = arrays(DataLoader::new(DataOptions::new().image_size(16).open(sandbox.path("scenes"))?))?;
    assert!(largest_difference(&batch[0], &sandbox.array("expected.npz", "scenes.x")) * 255.0 < 2.1);
    assert_eq!(batch[1].to_f64s(), sandbox.array("expected.npz", "scenes.label").to_f64s());
    Ok(())
}

fn augmented(sandbox: &Sandbox) -> Result<Data> {
    DataOptions::new()
        .image_size(16)
        .augment(Augmentation::RandomResizedCrop)
        .augment(Augmentation::HorizontalFlip)
        .open(sandbox.path("scenes"))
}

#[test]
fn draws_follow_from_seed_and_epoch_and_not_from_the_workers() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    let loader = DataLoader::new(augmented(&sandbox)?);
    let first = arrays(loader.clone())?;
    assert!(first == arrays(loader.clone().workers(Workers::Threads(3)))?);
    assert!(first != arrays(loader.clone().seed(1))?);

    let mut loader = loader.batch_size(99).shuffle(false);
    let epochs = [(); 2].map(|()| (&mut loader).into_iter().next().unwrap().unwrap().arrays().to_vec());
    assert!(epochs[0] == first && epochs[1] != first);
    Ok(())
}

#[test]
fn a_mask_is_cut_and_mirrored_as_its_image_is() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    for seed in 0..4 {
        let batch = arrays(DataLoader::new(augmented(&sandbox)?).seed(seed))?;
        let [x, masks] = [batch[0].to_f64s(), batch[1].to_f64s()];
        // The class of a pixel is its brightest channel.
        let is_right = |at: &usize| {
            let channel = |channel: usize| x[(at / 256 * 3 + channel) * 256 + at % 256];
            (0..3).all(|other| channel(other) <= channel(masks[*at] as usize))
        };
        let labelled = Vec::from_iter((0..masks.len()).filter(|&at| masks[at] != 255.0));
        let right = labelled.iter().filter(|at| is_right(at)).count();
        assert!(right as f64 > 0.9 * labelled.len() as f64, "{right} of {}", labelled.len());
    }
    Ok(())
}

#[test]
fn a_classifier_remembers_what_was_done_to_its_images() {
    let sandbox = Sandbox::with_own_files();
    let line = "train cnn --data photos --eval-data photos --image-size 12 --normalize imagenet --epochs 25";
    let trained = sandbox.run(&format!("{line} --save cnn.onnx"));
    assert!(trained.contains("accuracy 100.00%"), "{trained}");
    assert!(trained.ends_with(&sandbox.run("eval cnn.onnx --data photos")));

    sandbox.run("predict cnn.onnx --data photos --batch-size 4 --output answers.csv");
    let rows = sandbox.table("answers.csv");
    assert_eq!(
        rows[0],
        ["file", "prediction", "probability", "probability_Dog", "probability_bird", "probability_cat"]
    );
    assert_eq!(rows.len(), 1 + 14);
    for row in &rows[1..] {
        assert!(row[0].starts_with(&format!("{}/", row[1])), "{row:?}");
        assert_close(&[row[3..].iter().map(|cell| cell.parse::<f64>().unwrap()).sum()], &[1.0], 1e-5);
    }

    sandbox.run("predict cnn.onnx --data photos/cat/wide.jpg --output one.csv");
    assert_eq!(sandbox.table("one.csv")[1][..2], ["wide.jpg", "cat"]);
}

#[test]
fn predicted_masks_have_the_size_of_their_images() {
    let sandbox = Sandbox::with_own_files();
    let line = "train segmenter.onnx --data scenes --eval-data scenes --ignore-label 255 --epochs 60 --lr 0.05";
    let trained = sandbox.run(&format!("{line} --save trained.onnx"));
    assert!(trained.ends_with(&sandbox.run("eval trained.onnx --data scenes")), "{trained}");

    sandbox.run("predict trained.onnx --data scenes/images --output found.csv");
    assert_eq!(sandbox.table("found.csv")[2], ["1.png", "found-masks/1.png"]);
    std::fs::remove_dir_all(sandbox.path("scenes/masks")).unwrap();
    std::fs::rename(sandbox.path("found-masks"), sandbox.path("scenes/masks")).unwrap();
    let again = sandbox.run("eval trained.onnx --data scenes");
    assert!(again.contains("accuracy 100.00%, F1 1.0000, IoU 1.0000"), "{again}");
}

#[test]
fn folders_called_train_and_val_are_no_classes() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    sandbox.copy_folder(&sandbox.path("photos"), "split/train");
    sandbox.copy_folder(&sandbox.path("photos/cat"), "split/Val/cat");
    let data = Data::open(sandbox.path("split"))?;
    assert_eq!([data.samples(), data.test().unwrap().samples()], [Some(14), Some(4)]);

    // The one class of the evaluation keeps the number that it has in training.
    let trained = sandbox.run("train cnn --data split --image-size 12 --epochs 40");
    assert!(trained.contains("evaluation on 4 samples") && trained.contains("accuracy 100.00%"), "{trained}");
    Ok(())
}

#[test]
fn mistakes_with_images() {
    let sandbox = Sandbox::with_own_files();
    let photo = sandbox.read("photos/cat/wide.jpg");
    let mut huge = photo.clone();
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..frame + 9].copy_from_slice(&[0xea, 0x60, 0xea, 0x60]);
    for (name, bytes) in [("cut", &photo[..photo.len() - 99]), ("page", b"<html>"), ("huge", &huge), ("empty", b"")] {
        sandbox.copy_folder(&sandbox.path("photos"), name);
        sandbox.write(&format!("{name}/cat/bad.jpg"), bytes);
    }
    sandbox.copy_folder(&sandbox.path("photos"), "hollow");
    std::fs::create_dir(sandbox.path("hollow/fox")).unwrap();
    for name in ["lacking", "unequal", "coloured"] {
        sandbox.copy_folder(&sandbox.path("scenes"), name);
    }
    std::fs::remove_file(sandbox.path("lacking/masks/2.png")).unwrap();
    sandbox.write("unequal/masks/2.png", sandbox.read("scenes/masks/0.png"));
    sandbox.write("coloured/masks/2.png", sandbox.read("scenes/images/2.png"));

    let lines = [
        "train cnn --data cut --image-size 8",
        "train cnn --data page --image-size 8",
        "train cnn --data huge --image-size 8",
        "train cnn --data empty --image-size 8",
        "train cnn --data hollow --image-size 8",
        "train cnn --data photos/bird --image-size 8",
        "train cnn --data photos --image-size 0",
        "train cnn --data photos --normalize 123,116,103/58,57,57",
        "train cnn --data photos --normalize 0.5,0.5/1",
        "train cnn --data trees.npz --augment flip",
        "train segmenter.onnx --data scenes",
        "train segmenter.onnx --data scenes --ignore-label 255 --image-size 32",
        "train segmenter.onnx --data lacking --ignore-label 255",
        "train segmenter.onnx --data unequal --ignore-label 255",
        "train segmenter.onnx --data coloured --ignore-label 255",
    ];
    insta::assert_snapshot!(lines.map(|line| sandbox.refusal(line)).concat());
}
