fn main() -> std::process::ExitCode {
    topicwire::main()
}
