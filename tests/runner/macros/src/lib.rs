//! The `#[test]` attribute that `test-runner` puts in place of Rust's own.

use proc_macro::TokenStream;
use quote::quote;
use syn::{ItemFn, parse_macro_input};

/// Registers a function with the runner. Of the attributes for tests, it knows only `#[ignore]`.
#[proc_macro_attribute]
pub fn test(_: TokenStream, item: TokenStream) -> TokenStream {
    let mut function = parse_macro_input!(item as ItemFn);
    if function.attrs.iter().any(|it| it.path().is_ident("should_panic")) {
        return quote!(compile_error!("use `std::panic::catch_unwind` instead");).into();
    }
    let is_ignored = function.attrs.extract_if(.., |it| it.path().is_ident("ignore")).count() > 0;
    let name = &function.sig.ident;
    let registered = quote! {
        #function

        ::test_runner::submit!(::test_runner::Test {
            path: concat!(module_path!(), "::", stringify!(#name)),
            is_ignored: #is_ignored,
            run: || ::std::process::Termination::report(#name()),
        });
    };
    registered.into()
}
