//! A thread empties a list that `main` then indexes.

fn shorten(list: &mut Vec<u32>, length: usize) {
    list.truncate(length);
}

fn main() {
    let mut list = vec![1, 2, 3];
    std::thread::scope(|scope| {
        scope.spawn(|| (0..3).rev().for_each(|length| shorten(&mut list, length)));
    });
    println!("{}", list[0]);
}
