fn main() -> std::process::ExitCode {
    topicwire::configure_allocator();
    topicwire::main()
}
